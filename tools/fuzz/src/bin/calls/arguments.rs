//! Arguments, most of them sound and some not.

use pinned::ffi::*;
use pinned_fuzz::Dice;
use std::ffi::c_void;

pub const MIB: usize = 1 << 20;

/// What `PINNED_INIT` gives.
pub unsafe fn init<T>() -> T {
    let mut value: T = std::mem::zeroed();
    (&raw mut value).cast::<usize>().write(size_of::<T>());
    value
}

/// Lets every step through, or cancels once `user_data` bytes are done.
unsafe extern "C" fn progress(done: u64, total: u64, user_data: *mut c_void) -> i32 {
    assert!(done <= total);
    (done >= user_data as u64).into()
}

pub trait Arguments {
    fn size(&mut self) -> usize;
    fn size_or_default(&mut self) -> usize;
    fn alignment(&mut self) -> usize;
    fn flags(&mut self, usual: &[u32]) -> u32;
    fn backing(&mut self) -> u32;
    /// One of the `count` values of an enumeration, or the first that is none.
    fn kind(&mut self, count: usize) -> u32;
    fn struct_size<T>(&mut self) -> usize;
    fn progress(&mut self) -> (pinned_progress_callback_t, *mut c_void);
}

impl Arguments for Dice<'_> {
    fn size(&mut self) -> usize {
        match self.byte() {
            255 => self.pick(&[0, 65 * MIB, 256 * MIB, 1 << 40, 1 << 46, 1 << 63, usize::MAX - 4095, usize::MAX]),
            choice @ 192.. => (256 << (choice % 16)) + self.below(3) - 1,
            choice => (1 + self.byte()) << (choice % 13),
        }
    }

    fn size_or_default(&mut self) -> usize {
        if self.one_in(3) { self.size() } else { 0 }
    }

    fn alignment(&mut self) -> usize {
        if self.one_in(4) { self.pick(&[1, 512, 8192, 1 << 16, 2 * MIB, 8 * MIB, 3, 1 << 30, 1 << 31]) } else { 0 }
    }

    fn flags(&mut self, usual: &[u32]) -> u32 {
        match self.byte() {
            // The model holds every block to its pool's limit and to the process's.
            255 => 1 << self.below(32) & !PINNED_PAGEABLE_AT_LIMIT,
            160.. => self.pick(usual) | self.pick(usual),
            _ => 0,
        }
    }

    fn backing(&mut self) -> u32 {
        if self.one_in(2) { (self.below(7) as u32) << 24 } else { PINNED_BACKING_AUTO }
    }

    fn kind(&mut self, count: usize) -> u32 {
        if self.one_in(16) { self.below(count + 1) as u32 } else { 0 }
    }

    fn struct_size<T>(&mut self) -> usize {
        if self.one_in(128) { self.pick(&[0, 8, size_of::<T>() - 1, usize::MAX]) } else { size_of::<T>() }
    }

    fn progress(&mut self) -> (pinned_progress_callback_t, *mut c_void) {
        if self.one_in(8) { (Some(progress), self.size() as _) } else { (None, std::ptr::null_mut()) }
    }
}
