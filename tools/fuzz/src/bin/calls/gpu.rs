//! The simulated driver, and gates that hold its streams up.

use std::ffi::{CStr, CString};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

pub const LANES: usize = 3;

pub unsafe fn load(driver: &str) {
    let folder = std::env::var("SIM_DIR").expect("SIM_DIR names the folder of the simulated drivers");
    let path = CString::new(format!("{folder}/{driver}/libcuda.so.1")).unwrap();
    assert!(!libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL).is_null(), "cannot load {path:?}");
    cu!(cuInit, 0);
}

/// Every function that is called here takes only integers and pointers, so one signature serves.
pub unsafe fn invoke(name: &str, arguments: &[usize]) -> u64 {
    let function = libc::dlsym(libc::RTLD_DEFAULT, CString::new(name).unwrap().as_ptr());
    assert!(!function.is_null(), "the driver lacks {name}");
    let function: unsafe extern "C" fn(usize, usize, usize, usize) -> u64 = std::mem::transmute(function);
    let [a, b, c, d] = std::array::from_fn(|place| arguments.get(place).copied().unwrap_or(0));
    function(a, b, c, d)
}

/// Makes a driver call that has to succeed.
macro_rules! cu {
    ($name:ident $(, $argument:expr)*) => {
        assert_eq!($crate::gpu::invoke(stringify!($name), &[$($argument as usize),*]) as i32, 0, stringify!($name))
    };
}
pub(crate) use cu;

pub unsafe fn use_device(device: usize) {
    let mut context = 0usize;
    cu!(cuDevicePrimaryCtxRetain, &raw mut context, device);
    cu!(cuCtxSetCurrent, context);
}

/// Waits in relaxed mode, since another stream may be capturing.
pub unsafe fn synchronize(stream: usize) {
    let mut mode = 2;
    cu!(cuThreadExchangeStreamCaptureMode, &raw mut mode);
    cu!(cuStreamSynchronize, stream);
    cu!(cuThreadExchangeStreamCaptureMode, &raw mut mode);
}

pub unsafe fn count(what: &CStr) -> u64 {
    invoke("sim_count", &[what.as_ptr() as usize])
}

/// The arguments of `sim_fail`.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub prefix: &'static CStr,
    pub skip: usize,
    pub count: usize,
    pub code: usize,
}

impl Fault {
    /// Also tells whether it struck.
    pub unsafe fn during<T>(self, work: impl FnOnce() -> T) -> (T, bool) {
        invoke("sim_fail", &[self.prefix.as_ptr() as usize, self.skip, self.count, self.code]);
        (work(), invoke("sim_heal", &[]) > 0)
    }
}

struct Gates {
    shut: [bool; LANES],
    /// When they open by themselves.
    deadline: Option<Instant>,
}

static GATES: Mutex<Gates> = Mutex::new(Gates { shut: [false; LANES], deadline: None });
static CHANGED: Condvar = Condvar::new();

fn change(how: impl FnOnce(&mut Gates)) {
    how(&mut GATES.lock().unwrap());
    CHANGED.notify_all();
}

extern "C" fn wait_at_gate(lane: usize) {
    let mut gates = GATES.lock().unwrap();
    while gates.shut[lane] {
        match gates.deadline.map(|deadline| deadline.checked_duration_since(Instant::now())) {
            None => gates = CHANGED.wait(gates).unwrap(),
            Some(Some(left)) => gates = CHANGED.wait_timeout(gates, left).unwrap().0,
            Some(None) => gates.shut[lane] = false,
        }
    }
}

pub unsafe fn shut(lane: usize, stream: usize) {
    change(|gates| gates.shut[lane] = true);
    cu!(cuLaunchHostFunc, stream, wait_at_gate as *const (), lane);
}

pub fn open(lane: usize) {
    change(|gates| gates.shut[lane] = false);
}

pub fn is_shut(lane: usize) -> bool {
    GATES.lock().unwrap().shut[lane]
}

/// Runs a call that may wait for the GPU. If it takes long, the gates open.
pub fn without_deadlock<T>(work: impl FnOnce() -> T) -> T {
    change(|gates| gates.deadline = Some(Instant::now() + Duration::from_millis(3)));
    let result = work();
    change(|gates| gates.deadline = None);
    result
}
