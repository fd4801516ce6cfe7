//! Survives the end of the interpreter on a daemon thread.
//!
//! Before Python 3.14, such a thread is ended by `pthread_exit` when it next asks for the GIL. If that unwinding reaches
//! the `catch_unwind` around each of this module's functions, the process aborts.

struct ParkOnExit;

impl Drop for ParkOnExit {
    fn drop(&mut self) {
        while !std::thread::panicking() {
            std::thread::park();
        }
    }
}

/// Runs `work`, which may run Python code. If that ends the thread, it sleeps instead, as from Python 3.14 on.
// The frame of an `extern "C"` function runs no destructor in such an unwinding, so this needs a frame of its own.
#[inline(never)]
pub fn guarded<R>(work: impl FnOnce() -> R) -> R {
    let (mut work, mut result) = (Some(work), None);
    let guard = ParkOnExit;
    // The compiler takes Python's C functions never to unwind, and would leave the guard out if it saw only those.
    std::hint::black_box::<&mut dyn FnMut()>(&mut || result = work.take().map(|work| work()))();
    std::mem::forget(guard);
    result.expect("the work has run")
}
