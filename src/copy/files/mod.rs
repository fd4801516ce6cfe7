//! Lists of ranges of files, read into or written from any memory.
//!
//! A [`FilePlan`] checks the entries and sorts them. `lanes` decides how many threads work on each file, and a
//! [`FilePacker`] takes pieces from each lane in turn. A `Ledger` counts what is done.

mod lanes;
mod ledger;
mod packer;
mod plan;

pub use packer::{FileOptions, FilePacker};
pub use plan::{FileEntry, FilePlan};
