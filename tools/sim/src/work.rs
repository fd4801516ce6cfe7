//! What streams do: copies, host functions, and three kernels.

use crate::blocks::Job;
use crate::codes::*;
use crate::contexts::walks_host_page_tables;
use crate::graphs::Graph;
use crate::host::Kind;
use crate::streams::{submit, synchronize};
use crate::world::{self, Handle, IN_CALLBACK, Locked, Result, World, require, violation};
use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Acquire};

/// One end of a [`Copy2d`].
#[repr(C)]
pub struct Copy2dEnd {
    origin: [usize; 2],
    memory_type: i32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    from: Copy2dEnd,
    to: Copy2dEnd,
    width: usize,
    height: usize,
}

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
            found.is_on_device() && address + len <= start + found.len
        };
        require(self.memory_at(address).is_some_and(fits), INVALID_VALUE)
    }
}

impl Work {
    /// A copy that reads its source at once.
    unsafe fn staged(to: usize, from: usize, len: usize) -> Self {
        Self::Staged { to, bytes: std::slice::from_raw_parts(from as *const u8, len).into() }
    }
}

/// Whether the driver reads the source of an upload in the order of the stream, and not during the call.
fn uploads_in_order(world: &mut World, from: usize, len: usize, stream: Handle) -> Result<bool> {
    Ok(world.is_pinned(stream, from, len)? || walks_host_page_tables())
}

/// Checks the destination of a download, and returns whether the call waits for the stream.
fn download_waits(world: &mut World, to: usize, len: usize, stream: Handle) -> Result<bool> {
    require(!world.memory_at(to).is_some_and(|(_, it)| it.is_read_only()), INVALID_VALUE)?;
    let id = world.stream(stream)?;
    let pinned = world.is_pinned(stream, to, len)? || walks_host_page_tables();
    let managed = world.memory_at(to).is_some_and(|(_, it)| it.kind == Kind::Managed);
    Ok(!pinned || (managed && world.streams[&id].capture.is_none()))
}

unsafe fn upload(mut world: Locked, to: usize, from: usize, len: usize, stream: Handle) -> Result<Locked> {
    world.check_device_range(to, len)?;
    let work = match uploads_in_order(&mut world, from, len, stream)? {
        true => Work::Copy { to, from, len },
        false => Work::staged(to, from, len),
    };
    submit(world, stream, work)
}

fn download(mut world: Locked, to: usize, from: usize, len: usize, stream: Handle, wait: bool) -> Result {
    world.check_device_range(from, len)?;
    let waits = download_waits(&mut world, to, len, stream)? || wait;
    let world = submit(world, stream, Work::Copy { to, from, len })?;
    if waits { synchronize(world, stream) } else { Ok(()) }
}

unsafe fn copy_2d(mut world: Locked, &Copy2d { ref from, ref to, width, height }: &Copy2d, stream: Handle) -> Result {
    const HOST: i32 = 1;
    const DEVICE: i32 = 2;
    let is_upload = from.memory_type == HOST;
    let (host, device) = if is_upload { (from, to) } else { (to, from) };
    require((host.memory_type, device.memory_type) == (HOST, DEVICE) && height > 0, INVALID_VALUE)?;
    require([host, device].iter().all(|end| end.origin == [0, 0] && end.pitch >= width), INVALID_VALUE)?;
    let extent = |end: &Copy2dEnd| (height - 1) * end.pitch + width;
    world.check_device_range(device.device, extent(device))?;
    let reads_at_once = is_upload && !uploads_in_order(&mut world, host.host, extent(host), stream)?;
    let waits = !is_upload && download_waits(&mut world, host.host, extent(host), stream)?;
    let row = |index: usize| {
        let (host, device) = (host.host + index * host.pitch, device.device + index * device.pitch);
        let (to, from) = if is_upload { (device, host) } else { (host, device) };
        if reads_at_once { Work::staged(to, from, width) } else { Work::Copy { to, from, len: width } }
    };
    let world = submit(world, stream, Work::Rows((0..height).map(row).collect()))?;
    if waits { synchronize(world, stream) } else { Ok(()) }
}

driver_calls! {
    fn cuMemcpyHtoDAsync_v2(world, to: usize, from: usize, len: usize, stream: Handle) {
        world.current()?;
        upload(world, to, from, len, stream).map(drop)
    }

    fn cuMemcpyDtoHAsync_v2(world, to: usize, from: usize, len: usize, stream: Handle) {
        world.current()?;
        download(world, to, from, len, stream, false)
    }

    fn cuMemcpy2DAsync_v2(world, copy: *const Copy2d, stream: Handle) {
        world.current()?;
        copy_2d(world, &*copy, stream)
    }

    #[cfg(feature = "modern")]
    fn cuMemcpyBatchAsync(
        world, to: *const usize, from: *const usize, sizes: *const usize, count: usize, attributes: *const i32,
        firsts: *const usize, attribute_count: usize, _failed: usize, stream: Handle
    ) {
        require(stream > 1 && count > 0 && (attribute_count, *firsts, *attributes) == (1, 0, 1), INVALID_VALUE)?;
        let (id, mut work) = (world.stream(stream)?, Vec::new());
        require(world.streams[&id].capture.is_none(), STREAM_CAPTURE_UNSUPPORTED)?;
        for (to, from, len) in (0..count).map(|i| (*to.add(i), *from.add(i), *sizes.add(i))) {
            let (Some(to), Some(from)) = (world.host_address(to), world.host_address(from)) else {
                let context = world.streams[&id].context;
                world.contexts.entry(context).and_modify(|context| context.faulted = true);
                world::notify();
                return Ok(());
            };
            let (device, host) = if world.check_device_range(to, len).is_ok() { (to, from) } else { (from, to) };
            world.check_device_range(device, len).and(world.is_pinned(stream, host, len))?;
            work.push(Work::Copy { to, from, len });
        }
        work.into_iter().try_fold(world, |world, work| submit(world, stream, work)).map(drop)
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
