//! `pinnedctl report`: a dump as one page, with no script, whose size does not grow with the dump's.

mod command;
mod html;
mod legend;
mod map;
mod notes;
mod page;
mod pool;

pub use command::run;
pub use page::render;
