//! The virtual memory calls, for host memory. They need no context, and wait for nothing.

use crate::codes::*;
use crate::contexts::setting;
use crate::host::{Allocation, Kind};
use crate::world::{Handle, Result, require};
use std::ffi::c_void;

const GRANULE: usize = 2 << 20;
const ON_DEVICE: i32 = 1;
const ON_HOST_NODE: i32 = 3;
const EMPTY: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// Checks a `CUmemAllocationProp`: pinned, and on a NUMA node.
unsafe fn check_properties(properties: *const [i32; 4]) -> Result {
    require(matches!(*properties, [1, _, ON_HOST_NODE, node] if node < setting("SIM_NODES", 1)), INVALID_VALUE)
}

fn check_granules(len: usize) -> Result {
    require(len > 0 && len.is_multiple_of(GRANULE), INVALID_VALUE)
}

driver_calls! {
    fn cuMemGetAllocationGranularity(_world, granule: *mut usize, properties: *const [i32; 4], _option: i32) {
        check_properties(properties).map(|()| *granule = GRANULE)
    }

    fn cuMemAddressReserve(world, address: *mut usize, len: usize, alignment: usize, _hint: usize, _flags: u64) {
        check_granules(len)?;
        let alignment = alignment.max(GRANULE);
        let padded = libc::mmap(std::ptr::null_mut(), len + alignment, libc::PROT_NONE, EMPTY, -1, 0);
        require(padded != libc::MAP_FAILED, OUT_OF_MEMORY)?;
        *address = (padded as usize).next_multiple_of(alignment);
        let before = *address - padded as usize;
        libc::munmap(padded, before);
        libc::munmap((*address + len) as *mut c_void, alignment - before);
        world.reservations.insert(*address, len);
        Ok(())
    }

    fn cuMemAddressFree(world, address: usize, len: usize) {
        require(world.reservations.get(&address) == Some(&len), INVALID_VALUE)?;
        require(world.memory_in(&(address..address + len)).is_none(), INVALID_VALUE)?;
        world.reservations.remove(&address);
        libc::munmap(address as *mut c_void, len);
        Ok(())
    }

    fn cuMemCreate(world, handle: *mut Handle, len: usize, properties: *const [i32; 4], _flags: u64) {
        check_properties(properties).and(check_granules(len))?;
        *handle = world.new_handle();
        world.creations.insert(*handle, len);
        *world.created_on_node.entry((*properties)[3]).or_default() += len;
        Ok(())
    }

    fn cuMemRelease(world, handle: Handle) {
        world.creations.remove(&handle).map(drop).ok_or(INVALID_VALUE)
    }

    fn cuMemMap(world, address: usize, len: usize, offset: usize, handle: Handle, _flags: u64) {
        let reserved = world.reservations.range(..=address).next_back().is_some_and(|(at, n)| address + len <= at + n);
        let vacant = world.memory_in(&(address..address + len)).is_none();
        let whole = offset == 0 && world.creations.get(&handle) == Some(&len);
        require(reserved && vacant && whole && address.is_multiple_of(GRANULE), INVALID_VALUE)?;
        world.memory.insert(address, Allocation { kind: Kind::Mapped, len, flags: 3, context: 0, devices: 0 });
        Ok(())
    }

    fn cuMemSetAccess(world, address: usize, len: usize, access: *const [i32; 3], count: usize) {
        let piece = world.memory.get_mut(&address).filter(|piece| piece.len == len).ok_or(INVALID_VALUE)?;
        for entry in std::slice::from_raw_parts(access, count) {
            match *entry {
                [ON_DEVICE, device, 3] => piece.devices |= 1 << device,
                [ON_HOST_NODE, _, 3] => {
                    let access = libc::PROT_READ | libc::PROT_WRITE;
                    require(libc::mprotect(address as *mut c_void, len, access) == 0, OUT_OF_MEMORY)?;
                }
                _ => return Err(INVALID_VALUE),
            }
        }
        Ok(())
    }

    // A copy that is still queued then crashes the test, as it should.
    fn cuMemUnmap(world, address: usize, len: usize) {
        require(world.memory.get(&address).is_some_and(|it| it.kind == Kind::Mapped && it.len == len), INVALID_VALUE)?;
        let emptied = libc::mmap(address as *mut c_void, len, libc::PROT_NONE, EMPTY | libc::MAP_FIXED, -1, 0);
        require(emptied != libc::MAP_FAILED, OUT_OF_MEMORY)?;
        world.memory.remove(&address);
        Ok(())
    }
}
