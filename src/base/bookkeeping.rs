//! Surviving a failure of `malloc`. Rust would abort the process, which a library must not do.
//!
//! The C library's global allocator falls back to a static reserve, so the current call can finish and memory can still
//! be freed. Until `malloc` works again, calls that would add to the library's bookkeeping fail, and so do calls that
//! need a list too long for the reserve. A Rust program has its own global allocator, so it gets only the second check.

use crate::base::error::{Error, Result, error};
use crate::base::units::{KIB, MIB};
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A list of up to this many bytes is sure to fit in the reserve.
const SHORT_LIST: usize = MIB / 2;
/// `malloc` counts as working again once it can allocate this much.
const RECOVERY: usize = 64 * KIB;

/// Whether `malloc` has failed, and has not been seen to work since.
static MALLOC_FAILED: AtomicBool = AtomicBool::new(false);

/// Fails if `malloc` is failing. Call it before work that adds to the bookkeeping.
#[inline]
pub fn check() -> Result<()> {
    if MALLOC_FAILED.load(Relaxed) {
        probe(RECOVERY)?;
        MALLOC_FAILED.store(false, Relaxed);
    }
    Ok(())
}

/// Fails unless there is memory for a list of `count` items of `size` bytes.
pub fn check_list(count: usize, size: usize) -> Result<()> {
    let bytes = count.saturating_mul(size);
    if bytes > SHORT_LIST { probe(bytes) } else { Ok(()) }
}

/// Returns the error for a failure of `malloc`.
#[cold]
pub fn exhausted() -> Error {
    error!(OutOfMemory, "malloc has no memory for the library's bookkeeping; free some, or raise `ulimit -v`")
}

/// Fails unless `malloc` can allocate `bytes` at this moment.
#[cold]
fn probe(bytes: usize) -> Result<()> {
    let layout = Layout::array::<u8>(bytes).map_err(|_| exhausted())?;
    // SAFETY: the size is not zero, and what was allocated is freed once, with its layout.
    unsafe {
        // The compiler would otherwise drop an allocation that is not used, and assume that it succeeded.
        let memory = std::hint::black_box(System.alloc(layout));
        if memory.is_null() {
            return Err(exhausted());
        }
        System.dealloc(memory, layout);
    }
    Ok(())
}

#[cfg(feature = "c-library")]
mod reserve {
    use super::*;
    use crate::base::sync::Unpoisoned;
    use linked_list_allocator::Heap;
    use std::mem::MaybeUninit;
    use std::ptr::{NonNull, null_mut};
    use std::sync::Mutex;

    const SIZE: usize = 4 * MIB;
    /// A long list may not take the last of the reserve, which is needed to report the error and to free blocks.
    const KEPT_FOR_SMALL_REQUESTS: usize = 2 * MIB;

    /// It costs no memory until it is used.
    static mut MEMORY: [MaybeUninit<u8>; SIZE] = [MaybeUninit::uninit(); SIZE];
    static HEAP: Mutex<Heap> = Mutex::new(Heap::empty());

    /// Allocates with `malloc`, and from the reserve if that fails.
    struct WithReserve;

    #[global_allocator]
    static ALLOCATOR: WithReserve = WithReserve;

    fn is_in_reserve(memory: *mut u8) -> bool {
        memory.addr().wrapping_sub((&raw const MEMORY).addr()) < SIZE
    }

    #[cold]
    fn allocate_from_reserve(layout: Layout) -> *mut u8 {
        MALLOC_FAILED.store(true, Relaxed);
        let mut heap = HEAP.lock().unpoisoned();
        if heap.size() == 0 {
            // SAFETY: this happens once, and nothing else uses the memory.
            unsafe { heap.init((&raw mut MEMORY).cast(), SIZE) };
        }
        if layout.size() > RECOVERY && layout.size() + KEPT_FOR_SMALL_REQUESTS > heap.free() {
            return null_mut();
        }
        heap.allocate_first_fit(layout).map_or(null_mut(), NonNull::as_ptr)
    }

    // SAFETY: each request is passed to one of two allocators, and memory goes back to the one that it came from.
    unsafe impl GlobalAlloc for WithReserve {
        #[inline]
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            // SAFETY: passed on to the caller.
            let memory = unsafe { System.alloc(layout) };
            if memory.is_null() { allocate_from_reserve(layout) } else { memory }
        }

        #[inline]
        unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
            // SAFETY: the memory is not NULL, and was allocated with this layout by the allocator that gets it.
            unsafe {
                if is_in_reserve(memory) {
                    HEAP.lock().unpoisoned().deallocate(NonNull::new_unchecked(memory), layout);
                } else {
                    System.dealloc(memory, layout);
                }
            }
        }

        unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
            // SAFETY: the caller vouches for the memory and both sizes. A failed `realloc` leaves the memory as it was.
            unsafe {
                let resized = if is_in_reserve(memory) { null_mut() } else { System.realloc(memory, layout, size) };
                if !resized.is_null() {
                    return resized;
                }
                let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                if !moved.is_null() {
                    moved.copy_from_nonoverlapping(memory, layout.size().min(size));
                    self.dealloc(memory, layout);
                }
                moved
            }
        }
    }
}
