//! The commands of `pinnedctl`. They form a library so that the fuzzers can call them; it has no stable API.

pub mod bench;
pub mod doctor;
pub mod dump;
mod kinds;
mod preload_library;
pub mod report;
pub mod run;
mod text;
