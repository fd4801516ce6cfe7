//! The outcome of giving memory back.

#![forbid(unsafe_code)]

use crate::base::error::{Error, Result};
use crate::base::log;
use crate::base::units::Bytes;
use std::fmt::Display;

/// Memory that could not go back stays cached, and `error` tells why.
#[derive(Default)]
pub struct Released {
    pub bytes: usize,
    pub error: Option<Error>,
    /// Whether it waited for running kernels.
    pub waited: bool,
}

impl Released {
    pub fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.waited |= other.waited;
        self.error = self.error.take().or(other.error);
    }

    /// Notes that `owner` could not give back `len` bytes.
    pub fn add_failure(&mut self, owner: &dyn Display, len: usize, error: Error) {
        let work = format!("{owner} keeps {} that it could not give back", Bytes(len));
        self.error.get_or_insert(error.during(work).advise("a later pinned_trim tries again"));
    }

    pub fn into_result(self) -> Result<usize> {
        self.error.map_or(Ok(self.bytes), Err)
    }

    /// Logs the error, for calls that succeed even if memory has to stay. Returns the bytes.
    pub fn logged(self) -> usize {
        if let Some(error) = &self.error {
            log::failure(error);
        }
        self.bytes
    }
}
