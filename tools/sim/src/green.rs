//! Green contexts. One has streams of its own, and shares all else with its GPU's primary context. Its handle also
//! serves as its `CUcontext`, and a resource or its descriptor holds only a GPU's ordinal.

use crate::codes::*;
use crate::contexts::{end_context, release_primary};
use crate::world::{self, Handle, require};

driver_calls! {
    fn cuDeviceGetDevResource(world, device: i32, resource: *mut i32, _kind: i32) {
        world.device(device).map(|_| *resource = device)
    }

    fn cuDevSmResourceSplitByCount(
        _world, parts: *mut i32, count: *mut u32, whole: *const i32, _rest: usize, _flags: u32, _least: u32
    ) {
        (*parts, *count) = (*whole, 1);
        Ok(())
    }

    fn cuDevResourceGenerateDesc(_world, descriptor: *mut usize, resources: *const i32, _count: u32) {
        *descriptor = *resources as usize;
        Ok(())
    }

    fn cuGreenCtxCreate(world, green: *mut Handle, descriptor: usize, device: i32, flags: u32) {
        require(descriptor == device as usize && flags == 1, INVALID_VALUE)?;
        let primary = world.retain_primary(device)?;
        *green = world.new_handle();
        world.start_context(*green, device, primary);
        Ok(())
    }

    fn cuGreenCtxDestroy(world, green: Handle) {
        let device = world.context(green)?.device;
        end_context(world, green);
        release_primary(world::lock(), device)
    }

    fn cuCtxFromGreenCtx(world, context: *mut Handle, green: Handle) {
        world.context(green).map(|_| *context = green)
    }

    fn cuGreenCtxStreamCreate(world, stream: *mut Handle, green: Handle, flags: u32, _priority: i32) {
        world.context(green)?;
        require(flags == 1, INVALID_VALUE).map(|()| *stream = world.create_stream(green, flags))
    }

    fn cuStreamGetCtx_v2(world, stream: Handle, context: *mut Handle, green: *mut Handle) {
        let id = world.stream(stream)?;
        let own = world.streams[&id].context;
        *context = world.owner(own);
        *green = if *context == own { 0 } else { own };
        Ok(())
    }
}
