//! What a copier has done so far.

use super::route::Route;
use crate::os::file::FileAccess;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct Counters {
    bytes: [AtomicU64; Route::COUNT],
    /// Indexed by [`FileAccess`].
    file_bytes: [AtomicU64; 2],
    waits: AtomicU64,
}

impl Counters {
    #[inline]
    pub fn add_bytes(&self, route: Route, bytes: usize) {
        self.bytes[route as usize].fetch_add(bytes as u64, Relaxed);
    }

    pub fn add_file_bytes(&self, access: FileAccess, bytes: usize) {
        self.file_bytes[access as usize].fetch_add(bytes as u64, Relaxed);
    }

    /// Counts a staged copy that found all the staging held by other calls.
    pub fn add_wait(&self) {
        self.waits.fetch_add(1, Relaxed);
    }

    /// Returns the bytes of each route.
    pub fn bytes(&self) -> [u64; Route::COUNT] {
        self.bytes.each_ref().map(|bytes| bytes.load(Relaxed))
    }

    pub fn file_bytes(&self) -> [u64; 2] {
        self.file_bytes.each_ref().map(|bytes| bytes.load(Relaxed))
    }

    pub fn waits(&self) -> u64 {
        self.waits.load(Relaxed)
    }
}
