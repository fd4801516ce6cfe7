//! Devices and contexts.

use crate::codes::*;
use crate::world::{self, Handle, Locked, OWNER, Result, World, require};
use std::cell::Cell;
use std::ffi::c_char;
use std::sync::atomic::Ordering::Relaxed;

pub struct Device {
    primary: Handle,
    references: u32,
}

pub struct Context {
    pub device: i32,
    /// It changes when a primary context is reset.
    pub id: u64,
    pub alive: bool,
    pub faulted: bool,
    /// The context whose memory, events and modules it shares: the primary one for a green context, and else itself.
    pub owner: Handle,
}

thread_local! {
    // No destructor, since the driver is called from other destructors of an ending thread.
    static STACK: Cell<([Handle; 16], usize)> = const { Cell::new(([0; 16], 0)) };
}

fn top() -> Handle {
    let (handles, depth) = STACK.get();
    depth.checked_sub(1).map_or(0, |top| handles[top])
}

fn push(handle: Handle) {
    let (mut handles, depth) = STACK.get();
    handles[depth] = handle;
    STACK.set((handles, depth + 1));
}

fn pop() -> Handle {
    let (popped, (handles, depth)) = (top(), STACK.get());
    STACK.set((handles, depth.saturating_sub(1)));
    popped
}

impl World {
    pub fn context(&self, handle: Handle) -> Result<&Context> {
        let context = self.contexts.get(&handle).ok_or(INVALID_CONTEXT)?;
        require(context.alive, CONTEXT_IS_DESTROYED).map(|()| context)
    }

    pub fn check_healthy(&self, handle: Handle) -> Result {
        require(!self.context(handle)?.faulted, ILLEGAL_ADDRESS)
    }

    /// The current context, if it can do work.
    pub fn current(&self) -> Result<Handle> {
        self.check_healthy(top()).map(|()| top())
    }

    pub fn device(&mut self, device: i32) -> Result<&mut Device> {
        self.devices.get_mut(device as usize).ok_or(INVALID_DEVICE)
    }

    pub fn owner(&self, context: Handle) -> Handle {
        self.contexts.get(&context).map_or(0, |context| context.owner)
    }

    /// Whether the work of context `inner` counts as that of `outer` too.
    pub fn is_within(&self, inner: Handle, outer: Handle) -> bool {
        inner == outer || self.owner(inner) == outer
    }

    pub fn retain_primary(&mut self, device: i32) -> Result<Handle> {
        self.device(device)?.references += 1;
        let primary = self.device(device)?.primary;
        if self.context(primary).is_err() {
            self.start_context(primary, device, primary);
        }
        Ok(primary)
    }

    pub fn start_context(&mut self, handle: Handle, device: i32, owner: Handle) {
        let id = self.new_handle() as u64;
        self.contexts.insert(handle, Context { device, id, alive: true, faulted: false, owner });
    }
}

/// Lets the context's work finish, and then destroys everything that it owns.
pub fn end_context(world: Locked, handle: Handle) {
    let mut world = crate::streams::drain(world, Some(handle));
    world.contexts.entry(handle).and_modify(|context| context.alive = false);
    world.free_memory_of(handle);
    world.end_streams_of(handle);
    world::notify();
}

pub fn release_primary(mut world: Locked, device: i32) -> Result {
    let device = world.device(device)?;
    device.references = device.references.checked_sub(1).ok_or(INVALID_CONTEXT)?;
    if let Device { primary, references: 0 } = *device {
        end_context(world, primary);
    }
    Ok(())
}

pub fn setting(variable: &str, default: i32) -> i32 {
    std::env::var(variable).map_or(default, |text| text.parse().expect("a number"))
}

pub fn walks_host_page_tables() -> bool {
    setting("SIM_HOST_PAGE_TABLES", 0) != 0
}

pub fn registered_memory_keeps_its_address() -> bool {
    setting("SIM_SAME_ADDRESS", 1) != 0
}

pub fn is_confidential() -> bool {
    setting("SIM_CONFIDENTIAL", 0) != 0
}

driver_calls! {
    fn cuInit(world, _flags: u32) {
        require(setting("SIM_INIT", 0) == 0, setting("SIM_INIT", 0))?;
        require(setting("SIM_DEVICES", 1) > 0, NO_DEVICE)?;
        if OWNER.swap(std::process::id(), Relaxed) == 0 {
            world.devices =
                (0..setting("SIM_DEVICES", 1)).map(|_| Device { primary: world.new_handle(), references: 0 }).collect();
        }
        Ok(())
    }

    fn cuDriverGetVersion(_world, version: *mut i32) {
        *version = if cfg!(feature = "modern") { 13000 } else { 11040 };
        Ok(())
    }

    fn cuDeviceGet(world, device: *mut i32, ordinal: i32) {
        world.device(ordinal).map(|_| *device = ordinal)
    }

    fn cuDeviceGetCount(world, count: *mut i32) {
        *count = world.devices.len() as i32;
        Ok(())
    }

    fn cuDeviceGetName(world, name: *mut c_char, len: i32, device: i32) {
        libc::snprintf(name, len as usize, c"simulated GPU %d".as_ptr(), device);
        world.device(device).map(drop)
    }

    fn cuDeviceGetPCIBusId(world, id: *mut c_char, len: i32, device: i32) {
        libc::snprintf(id, len as usize, c"0000:A%d:00.0".as_ptr(), device);
        world.device(device).map(drop)
    }

    fn cuDeviceGetAttribute(world, value: *mut i32, attribute: i32, device: i32) {
        world.device(device)?;
        *value = match attribute {
            99 | 102 | 113 => 1,
            91 => registered_memory_keeps_its_address().into(),
            115 => 0,
            141 if cfg!(feature = "modern") => (setting("SIM_MAPS_HOST", 1) != 0 && !is_confidential()).into(),
            100 => walks_host_page_tables().into(),
            134 if cfg!(feature = "modern") => device % setting("SIM_NODES", 1),
            _ => return Err(INVALID_VALUE),
        };
        Ok(())
    }

    fn cuDevicePrimaryCtxRetain(world, context: *mut Handle, device: i32) {
        world.retain_primary(device).map(|primary| *context = primary)
    }

    fn cuDevicePrimaryCtxRelease_v2(world, device: i32) {
        release_primary(world, device)
    }

    fn cuDevicePrimaryCtxReset_v2(world, device: i32) {
        let primary = world.device(device)?.primary;
        end_context(world, primary);
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(world, device: i32, flags: *mut u32, active: *mut i32) {
        let primary = world.device(device)?.primary;
        (*flags, *active) = (0, world.context(primary).is_ok().into());
        Ok(())
    }

    fn cuCtxCreate_v2(world, context: *mut Handle, _flags: u32, device: i32) {
        world.device(device)?;
        *context = world.new_handle();
        world.start_context(*context, device, *context);
        push(*context);
        Ok(())
    }

    fn cuCtxDestroy_v2(world, context: Handle) {
        world.context(context)?;
        end_context(world, context);
        if top() == context {
            pop();
        }
        Ok(())
    }

    fn cuCtxGetCurrent(_world, context: *mut Handle) {
        *context = top();
        Ok(())
    }

    fn cuCtxSetCurrent(_world, context: Handle) {
        pop();
        if context != 0 {
            push(context);
        }
        Ok(())
    }

    fn cuCtxPushCurrent_v2(world, context: Handle) {
        require(world.contexts.contains_key(&context), INVALID_CONTEXT).map(|()| push(context))
    }

    fn cuCtxPopCurrent_v2(_world, context: *mut Handle) {
        *context = pop();
        require(*context != 0, INVALID_CONTEXT)
    }

    fn cuCtxGetDevice(world, device: *mut i32) {
        world.context(top()).map(|context| *device = context.device)
    }

    #[cfg(feature = "modern")]
    fn cuCtxGetId(world, context: Handle, id: *mut u64) {
        world.context(if context == 0 { top() } else { context }).map(|context| *id = context.id)
    }

    fn cuCtxGetApiVersion(world, context: Handle, version: *mut u32) {
        world.context(context).map(|_| *version = 3020)
    }

    fn cuCtxSynchronize(world) {
        let context = world.current()?;
        world.invalidate_captures(|stream, _| stream.context == context)?;
        crate::streams::drain(world, Some(context)).check_healthy(context)
    }
}
