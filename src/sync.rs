//! Locks that stay usable after a panic, which the C layer reports and survives.

#![forbid(unsafe_code)]

use std::sync::{LockResult, PoisonError};

pub trait Unpoisoned<T> {
    fn unpoisoned(self) -> T;
}

impl<T> Unpoisoned<T> for LockResult<T> {
    #[inline]
    fn unpoisoned(self) -> T {
        self.unwrap_or_else(PoisonError::into_inner)
    }
}
