//! Starts threads without the dynamic loader's lock.
//!
//! A thread of Rust's library takes that lock as it starts, to register a destructor. The constructors of a plug-in run
//! under the same lock, so one that waited for such a thread would deadlock. The work that is given to these threads must
//! not use a thread-local variable with a destructor either.

use std::any::Any;
use std::ffi::{CStr, c_void};
use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};

const STACK_BYTES: usize = 2 << 20;

type Panic = Box<dyn Any + Send>;

/// A running thread, which is joined on drop.
pub struct Thread<'a> {
    handle: Option<libc::pthread_t>,
    work: PhantomData<&'a ()>,
}

impl<'a> Thread<'a> {
    /// # Safety
    /// Unless `work` is `'static`, the result is not leaked.
    pub unsafe fn spawn<F: FnOnce() + Send + 'a>(name: &'static CStr, work: F) -> io::Result<Self> {
        extern "C" fn run<F: FnOnce()>(start: *mut c_void) -> *mut c_void {
            // SAFETY: `spawn` has made this box for this thread.
            let (name, work) = *unsafe { Box::from_raw(start.cast::<(&CStr, F)>()) };
            // SAFETY: the name is a C string.
            unsafe { libc::prctl(libc::PR_SET_NAME, name.as_ptr()) };
            catch_unwind(AssertUnwindSafe(work))
                .map_or_else(|panic| Box::into_raw(Box::new(panic)).cast(), |()| null_mut())
        }
        let (start, mut handle, mut attributes) = (Box::into_raw(Box::new((name, work))), 0, MaybeUninit::uninit());
        // SAFETY: the attributes are initialised before their use. The thread takes the box, or else it is dropped here.
        unsafe {
            libc::pthread_attr_init(attributes.as_mut_ptr());
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK_BYTES);
            let mut code = libc::pthread_create(&mut handle, attributes.as_ptr(), run::<F>, start.cast());
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            // The program's thread-local variables lie in the stack, and the default one has room for them.
            if code == libc::EINVAL {
                code = libc::pthread_create(&mut handle, null(), run::<F>, start.cast());
            }
            if code != 0 {
                drop(Box::from_raw(start));
                return Err(io::Error::from_raw_os_error(code));
            }
        }
        Ok(Self { handle: Some(handle), work: PhantomData })
    }

    /// Whether it is the calling thread.
    pub fn is_current(&self) -> bool {
        // SAFETY: it has no preconditions.
        self.handle == Some(unsafe { libc::pthread_self() })
    }

    /// Waits for the thread to end, and returns its panic if it had one.
    pub fn join(&mut self) -> Option<Panic> {
        let mut result = null_mut();
        // SAFETY: the thread has not been joined, and its result is NULL or a box from `run`.
        unsafe {
            libc::pthread_join(self.handle.take()?, &mut result);
            (!result.is_null()).then(|| *Box::from_raw(result.cast::<Panic>()))
        }
    }
}

impl Thread<'static> {
    /// Lets the thread end by itself.
    pub fn detach(mut self) {
        if let Some(handle) = self.handle.take() {
            // SAFETY: the thread has not been joined, and its work borrows nothing.
            unsafe { libc::pthread_detach(handle) };
        }
    }
}

impl Drop for Thread<'_> {
    fn drop(&mut self) {
        self.join();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drop_waits_for_the_work_and_a_join_returns_its_panic() {
        let mut ran = false;
        // SAFETY: neither thread is leaked.
        let mut failing = unsafe {
            drop(Thread::spawn(c"test", || ran = true).unwrap());
            Thread::spawn(c"test", || std::panic::resume_unwind(Box::new(7))).unwrap()
        };
        assert!(ran);
        assert_eq!(failing.join().unwrap().downcast_ref(), Some(&7));
    }
}
