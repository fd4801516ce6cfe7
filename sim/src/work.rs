//! What streams do: copies, host functions, and the tests' one kernel.

use crate::codes::*;
use crate::graphs::Graph;
use crate::host::Kind;
use crate::streams::{submit, synchronize};
use crate::world::{Handle, IN_CALLBACK, Locked, Result, World, require};
use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Acquire};

pub type HostFunction = unsafe extern "C" fn(usize);

/// The kernel that spins until the 32-bit word at its argument is not zero.
const WAIT_FOR_FLAG: Handle = 1;

#[derive(Clone)]
pub enum Work {
    Nothing,
    Copy {
        to: usize,
        from: usize,
        len: usize,
    },
    /// An upload of pageable memory, which the driver reads before it returns.
    Staged {
        to: usize,
        bytes: Arc<[u8]>,
    },
    WaitForFlag(usize),
    Call(HostFunction, usize),
    Graph(Graph),
}

impl Work {
    pub fn run(&self) {
        // SAFETY: the program keeps what it queued valid. Where it does not, a crash is the right result of a test.
        unsafe {
            match *self {
                Self::Nothing => {}
                Self::Copy { to, from, len } => std::ptr::copy(from as *const u8, to as *mut u8, len),
                Self::Staged { to, ref bytes } => std::ptr::copy(bytes.as_ptr(), to as *mut u8, bytes.len()),
                Self::WaitForFlag(flag) => {
                    while AtomicU32::from_ptr(flag as *mut u32).load(Acquire) == 0 {
                        std::thread::sleep(std::time::Duration::from_micros(100));
                    }
                }
                Self::Call(function, argument) => call_back(function, argument),
                Self::Graph(ref graph) => graph.work.iter().for_each(Self::run),
            }
        }
    }
}

pub unsafe fn call_back(function: HostFunction, argument: usize) {
    IN_CALLBACK.set(true);
    function(argument);
    IN_CALLBACK.set(false);
}

impl World {
    /// Whether `len` bytes at `address` are known to the driver. A copy may run on only from one mapped piece to the
    /// next.
    fn is_pinned(&mut self, stream: Handle, address: usize, len: usize) -> Result<bool> {
        let stream = self.stream(stream)?;
        let device = self.context(self.streams[&stream].context)?.device;
        let mut reached = address;
        while reached < address + len {
            let Some((start, piece)) = self.memory_at(reached) else {
                return require(reached == address, INVALID_VALUE).map(|()| false);
            };
            let whole = reached == address && start + piece.len >= address + len;
            require((whole || piece.context == 0) && piece.devices >> device & 1 == 1, INVALID_VALUE)?;
            reached = start + piece.len;
        }
        Ok(true)
    }

    fn check_device_range(&self, address: usize, len: usize) -> Result {
        let fits = |(start, found): (usize, crate::host::Allocation)| {
            found.kind == Kind::Device && address + len <= start + found.len
        };
        require(self.memory_at(address).is_some_and(fits), INVALID_VALUE)
    }
}

unsafe fn upload(mut world: Locked, to: usize, from: usize, len: usize, stream: Handle) -> Result<Locked> {
    world.check_device_range(to, len)?;
    let work = match world.is_pinned(stream, from, len)? {
        true => Work::Copy { to, from, len },
        false => Work::Staged { to, bytes: std::slice::from_raw_parts(from as *const u8, len).into() },
    };
    submit(world, stream, work)
}

fn download(mut world: Locked, to: usize, from: usize, len: usize, stream: Handle, wait: bool) -> Result {
    world.check_device_range(from, len)?;
    let pinned = world.is_pinned(stream, to, len)?;
    let world = submit(world, stream, Work::Copy { to, from, len })?;
    if wait || !pinned { synchronize(world, stream) } else { Ok(()) }
}

driver_calls! {
    fn cuMemcpyHtoDAsync_v2(world, to: usize, from: usize, len: usize, stream: Handle) {
        upload(world, to, from, len, stream).map(drop)
    }

    fn cuMemcpyDtoHAsync_v2(world, to: usize, from: usize, len: usize, stream: Handle) {
        download(world, to, from, len, stream, false)
    }

    fn cuMemcpyHtoD_v2(world, to: usize, from: usize, len: usize) {
        synchronize(upload(world, to, from, len, 0)?, 0)
    }

    fn cuMemcpyDtoH_v2(world, to: usize, from: usize, len: usize) {
        download(world, to, from, len, 0, true)
    }

    fn cuLaunchHostFunc(world, stream: Handle, function: HostFunction, argument: usize) {
        submit(world, stream, Work::Call(function, argument)).map(drop)
    }

    fn cuModuleLoadData(world, module: *mut Handle, _image: *const c_char) {
        *module = world.current()?;
        drop(crate::streams::drain(world, Some(*module)));
        Ok(())
    }

    fn cuModuleGetFunction(_world, function: *mut Handle, _module: Handle, name: *const c_char) {
        *function = WAIT_FOR_FLAG;
        require(CStr::from_ptr(name) == c"wait_for_flag", NOT_FOUND)
    }

    fn cuLaunchKernel(
        world, function: Handle, _gx: u32, _gy: u32, _gz: u32, _bx: u32, _by: u32, _bz: u32, _shared: u32,
        stream: Handle, arguments: *const *const usize, _extra: usize
    ) {
        require(function == WAIT_FOR_FLAG, INVALID_HANDLE)?;
        submit(world, stream, Work::WaitForFlag(**arguments)).map(drop)
    }
}
