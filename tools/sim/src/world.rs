//! All of the simulation's state, under one lock.

use crate::codes::*;
use crate::contexts::{Context, Device};
use crate::control::Fault;
use crate::graphs::Graph;
use crate::host::Allocation;
use crate::streams::{Event, Stream};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};

pub type Result<T = ()> = std::result::Result<T, i32>;
pub type Locked = MutexGuard<'static, World>;
/// Names a context, stream, event or graph.
pub type Handle = usize;

#[derive(Default)]
pub struct World {
    last_handle: Handle,
    pub devices: Vec<Device>,
    pub contexts: BTreeMap<Handle, Context>,
    /// Host and device memory by address.
    pub memory: BTreeMap<usize, Allocation>,
    /// Lengths by address.
    pub reservations: BTreeMap<usize, usize>,
    /// The sizes of what `cuMemCreate` made.
    pub creations: BTreeMap<Handle, usize>,
    /// The total bytes that `cuMemCreate` has made on each NUMA node.
    pub created_on_node: BTreeMap<i32, usize>,
    /// Streams by id. Ids are never reused.
    pub streams: BTreeMap<Handle, Stream>,
    /// Stream ids by handle. Handles are reused.
    pub stream_handles: BTreeMap<Handle, Handle>,
    pub events: BTreeMap<Handle, Event>,
    pub graphs: BTreeMap<Handle, Graph>,
    /// Threads that wait for the whole GPU, and so hold up all launches.
    pub draining: usize,
    pub fault: Option<Fault>,
    pub faults_injected: u64,
    pub calls: BTreeMap<&'static str, u64>,
}

static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);
static CHANGED: Condvar = Condvar::new();
/// The process that called `cuInit`.
pub static OWNER: AtomicU32 = AtomicU32::new(0);

/// The calls that work in a stream callback, although the driver documents none as allowed.
const ALLOWED_IN_CALLBACKS: [&str; 5] =
    ["cuStreamIsCapturing", "cuStreamGetId", "cuEventQuery", "cuEventRecord", "cuThreadExchangeStreamCaptureMode"];

thread_local! {
    pub static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

pub fn lock() -> Locked {
    WORLD.lock().unwrap()
}

pub fn notify() {
    CHANGED.notify_all();
}

pub fn wait_until(world: Locked, done: impl Fn(&World) -> bool) -> Locked {
    CHANGED.wait_while(world, |world| !done(world)).unwrap()
}

/// Runs the checks that precede every driver call.
pub fn enter(call: &'static str) -> Result<Locked> {
    let owner = OWNER.load(Relaxed);
    require(owner == std::process::id() || (owner == 0 && call == "cuInit"), NOT_INITIALIZED)?;
    require(!IN_CALLBACK.get() || ALLOWED_IN_CALLBACKS.contains(&call), NOT_PERMITTED)?;
    let mut world = lock();
    *world.calls.entry(call).or_default() += 1;
    if let Some(code) = world.fault.as_mut().and_then(|fault| fault.strikes(call)) {
        world.faults_injected += 1;
        return Err(code);
    }
    Ok(world)
}

pub fn require(condition: bool, code: i32) -> Result {
    if condition { Ok(()) } else { Err(code) }
}

/// Aborts the process for a misuse on which the real driver would crash or corrupt data.
pub fn violation(what: &str) -> ! {
    eprintln!("simulated driver: {what}");
    std::process::abort()
}

impl World {
    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 16;
        0x10000 + self.last_handle
    }
}
