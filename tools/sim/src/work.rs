//! What streams do: copies, host functions, and three kernels.

use crate::blocks::Job;
use crate::codes::*;
use crate::graphs::Graph;
use crate::host::Kind;
use crate::streams::submit;
use crate::world::{self, Handle, IN_CALLBACK, require, violation};
use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Acquire};

pub type HostFunction = unsafe extern "C" fn(usize);

/// The kernel that spins until the 32-bit word at its argument is not zero.
const WAIT_FOR_FLAG: Handle = 1;
/// The library's kernel, which copies the tiles of a table. A function's handle is its context's plus one of these.
const GATHER: Handle = 2;
/// The library's kernel for the blocks of a layout.
const BLOCKS: Handle = 3;

#[derive(Clone)]
pub enum Work {
    Nothing,
    Copy {
        to: usize,
        from: usize,
        len: usize,
    },
    /// Bytes that are known when the call returns: those of a memset, or of an upload of pageable memory.
    Staged {
        to: usize,
        bytes: Arc<[u8]>,
    },
    /// The rows of a 2D copy.
    Rows(Arc<[Work]>),
    WaitForFlag(usize),
    Gather {
        table: usize,
        count: usize,
        context: Handle,
    },
    Blocks(Box<Job>, Handle),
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
                Self::Rows(ref rows) => rows.iter().for_each(Self::run),
                Self::WaitForFlag(flag) => {
                    while AtomicU32::from_ptr(flag as *mut u32).load(Acquire) == 0 {
                        std::thread::sleep(std::time::Duration::from_micros(100));
                    }
                }
                Self::Gather { table, count, context } => {
                    let table = reach(context, table, count * size_of::<[usize; 3]>(), false);
                    for &[to, from, len] in std::slice::from_raw_parts(table as *const [usize; 3], count) {
                        let (to, from) = (reach(context, to, len, true), reach(context, from, len, false));
                        Self::Copy { to, from, len }.run();
                    }
                }
                Self::Blocks(ref job, context) => job.run(|address, len, write| reach(context, address, len, write)),
                Self::Call(function, argument) => call_back(function, argument),
                Self::Graph(ref graph) => graph.work.iter().for_each(Self::run),
            }
        }
    }
}

/// The host address of a range that a kernel touches. A kernel faults on memory that is not pinned, is another
/// context's, is read-only, or has another device address.
fn reach(context: Handle, device_address: usize, len: usize, write: bool) -> usize {
    let world = world::lock();
    let on_host = |offset| {
        let address = world.host_address(device_address + offset);
        address.unwrap_or_else(|| violation("a kernel used an address that is not the memory's device address"))
    };
    let (first, mut reached) = (on_host(0), 0);
    while reached < len {
        match world.memory_at(on_host(reached)) {
            Some((start, it))
                if (it.kind != Kind::Device || it.context == context) && !(write && it.is_read_only()) =>
            {
                reached = start + it.len - first;
            }
            _ => violation("a kernel touched memory that it cannot reach"),
        }
    }
    first
}

pub unsafe fn call_back(function: HostFunction, argument: usize) {
    IN_CALLBACK.set(true);
    function(argument);
    IN_CALLBACK.set(false);
}

driver_calls! {
    fn cuLaunchHostFunc(world, stream: Handle, function: HostFunction, argument: usize) {
        submit(world, stream, Work::Call(function, argument)).map(drop)
    }

    fn cuModuleLoadData(world, module: *mut Handle, _image: *const c_char) {
        *module = world.current()?;
        drop(crate::streams::drain(world, Some(*module)));
        Ok(())
    }

    fn cuModuleGetFunction(_world, function: *mut Handle, module: Handle, name: *const c_char) {
        let known = [(c"wait_for_flag", WAIT_FOR_FLAG), (c"pinned_gather", GATHER), (c"pinned_blocks", BLOCKS)];
        *function = module + known.iter().find(|(known, _)| *known == CStr::from_ptr(name)).ok_or(NOT_FOUND)?.1;
        Ok(())
    }

    fn cuModuleUnload(world, module: Handle) {
        world.context(module).map(drop)
    }

    fn cuLaunchKernel(
        world, function: Handle, _gx: u32, _gy: u32, _gz: u32, _bx: u32, _by: u32, _bz: u32, _shared: u32,
        stream: Handle, arguments: *const *const usize, _extra: usize
    ) {
        let id = world.stream(stream)?;
        let (context, kernel) = (world.owner(world.streams[&id].context), function % 16);
        require(world.owner(function - kernel) == context, INVALID_HANDLE)?;
        let work = match kernel {
            WAIT_FOR_FLAG => Work::WaitForFlag(**arguments),
            GATHER => Work::Gather { table: **arguments, count: *(*arguments.add(1)).cast::<u32>() as usize, context },
            BLOCKS => Work::Blocks(Box::new((*arguments).cast::<Job>().read()), context),
            _ => return Err(INVALID_HANDLE),
        };
        submit(world, stream, work).map(drop)
    }
}
