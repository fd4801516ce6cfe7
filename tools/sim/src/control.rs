//! What tests call to steer and inspect the simulation.

use crate::host::Kind;
use crate::world;
use std::ffi::{CStr, c_char};

pub(crate) struct Fault {
    prefix: String,
    skip: u64,
    count: u64,
    code: i32,
}

impl Fault {
    pub(crate) fn strikes(&mut self, call: &str) -> Option<i32> {
        // Popping a context never fails: a caller could not recover, and the real call fails only on an empty stack.
        if !call.starts_with(&self.prefix) || call == "cuCtxPopCurrent_v2" || self.count == 0 {
            return None;
        }
        match self.skip.checked_sub(1) {
            Some(left) => self.skip = left,
            None => {
                self.count -= 1;
                return Some(self.code);
            }
        }
        None
    }
}

/// Of the calls whose name starts with `prefix`, lets `skip` pass and then fails `count` with `code`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sim_fail(prefix: *const c_char, skip: u64, count: u64, code: i32) {
    world::lock().fault = Some(Fault { prefix: CStr::from_ptr(prefix).to_string_lossy().into(), skip, count, code });
}

/// Stops failing calls, and returns how many failed.
#[unsafe(no_mangle)]
pub extern "C" fn sim_heal() -> u64 {
    let mut world = world::lock();
    world.fault = None;
    std::mem::take(&mut world.faults_injected)
}

/// Gives every context a sticky error, as a kernel's bad access would. Only a reset clears it.
#[unsafe(no_mangle)]
pub extern "C" fn sim_fault_gpu() {
    world::lock().contexts.values_mut().for_each(|context| context.faulted = true);
    world::notify();
}

/// Returns one of the counts named below, or else the number of calls with this prefix so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sim_count(what: *const c_char) -> u64 {
    let world = world::lock();
    let count = match &*CStr::from_ptr(what).to_string_lossy() {
        "pinned_bytes" => world.pins().map(|pin| pin.len).sum(),
        "pins" => world.pins().count(),
        "reservations" => world.reservations.len(),
        "creations" => world.creations.len(),
        "created_on_node_1" => world.created_on_node.get(&1).copied().unwrap_or(0),
        "device_bytes" => world.memory.values().filter(|it| it.kind == Kind::Device).map(|it| it.len).sum(),
        "events" => world.events.len(),
        prefix => return world.calls.iter().filter(|(call, _)| call.starts_with(prefix)).map(|(_, count)| count).sum(),
    };
    count as u64
}
