//! Events.

use cudarc::driver::sys::CUevent;

/// An event without timing. It must not be used once its context is gone: the driver would crash.
#[derive(Clone, Copy)]
pub struct Event(usize);

impl Event {
    /// # Safety
    /// `handle` is an event that is not destroyed while the result is used.
    pub unsafe fn new(handle: CUevent) -> Self {
        Self(handle as usize)
    }

    #[inline]
    pub(super) fn handle(self) -> CUevent {
        self.0 as CUevent
    }
}
