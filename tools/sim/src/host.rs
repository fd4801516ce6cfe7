//! Allocated and registered memory. GPU memory is host memory here, but the CPU is not meant to touch it.

use crate::codes::*;
use crate::contexts::{is_confidential, registered_memory_keeps_its_address, setting, walks_host_page_tables};
use crate::protection::protection;
use crate::streams::drain;
use crate::world::{Handle, Locked, Result, World, require, violation};
use std::ffi::c_void;
use std::ops::Range;

const DEVICE_MAP: u32 = 2;
const READ_ONLY: u32 = 8;
/// A device address that differs from its host address does so only above these bits.
const ADDRESS_BITS: u32 = 48;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    Managed,
    Allocated,
    Registered,
    #[cfg(feature = "modern")]
    Mapped,
}

#[derive(Clone, Copy)]
pub struct Allocation {
    pub kind: Kind,
    pub len: usize,
    pub flags: u32,
    /// Zero for mapped memory, which outlives every context.
    pub context: Handle,
    /// One bit for each GPU that may use it.
    pub devices: u64,
}

impl Allocation {
    /// Whether the driver reports it as GPU memory.
    pub fn is_on_device(&self) -> bool {
        matches!(self.kind, Kind::Device | Kind::Managed)
    }

    pub fn is_read_only(&self) -> bool {
        self.kind == Kind::Registered && self.flags & READ_ONLY != 0
    }

    /// Where the GPU finds `address`, if this allocation begins at `start`. Where registrations have device addresses
    /// of their own, neighbours on the host are not neighbours there.
    fn device_address(&self, start: usize, address: usize) -> usize {
        if self.kind == Kind::Registered && !registered_memory_keeps_its_address() {
            address | (1 + start % 251) << ADDRESS_BITS
        } else {
            address
        }
    }
}

impl World {
    /// The host address behind a device address. `None` if the GPU finds that memory at another address.
    pub fn host_address(&self, device_address: usize) -> Option<usize> {
        let address = device_address % (1 << ADDRESS_BITS);
        let expected = self.memory_at(address).map_or(address, |(start, it)| it.device_address(start, address));
        (expected == device_address).then_some(address)
    }

    pub fn memory_at(&self, address: usize) -> Option<(usize, Allocation)> {
        self.memory_in(&(address..address + 1))
    }

    pub fn memory_in(&self, range: &Range<usize>) -> Option<(usize, Allocation)> {
        let (&start, &allocation) = self.memory.range(..range.end).next_back()?;
        (start + allocation.len > range.start).then_some((start, allocation))
    }

    pub fn pins(&self) -> impl Iterator<Item = &Allocation> {
        self.memory.values().filter(|allocation| allocation.kind != Kind::Device)
    }

    fn check_pin_limit(&self, more: usize) -> Result {
        let Ok(limit) = usize::try_from(setting("SIM_PIN_LIMIT", -1)) else { return Ok(()) };
        require(self.pins().map(|pin| pin.len).sum::<usize>() + more <= limit << 20, OUT_OF_MEMORY)
    }

    pub fn free_memory_of(&mut self, context: Handle) {
        let starts: Vec<_> =
            self.memory.iter().filter(|(_, it)| it.context == context).map(|(&start, _)| start).collect();
        starts.into_iter().for_each(|start| self.remove_memory(start));
    }

    fn remove_memory(&mut self, start: usize) {
        let allocation = self.memory.remove(&start).expect("it is listed");
        if allocation.kind != Kind::Registered {
            // SAFETY: `allocate` mapped exactly these pages.
            unsafe { libc::munmap((start & !4095) as *mut c_void, allocation.len + start % 4096) };
        } else if protection(&(start..start + allocation.len)).is_none() {
            violation("memory was unmapped while it was registered");
        }
    }
}

fn host_alloc_kind() -> Kind {
    if is_confidential() { Kind::Managed } else { Kind::Allocated }
}

fn allocate(mut world: Locked, kind: Kind, len: usize, flags: u32) -> Result<usize> {
    let context = world.owner(world.current()?);
    world.forbid_under_capture()?;
    if len == 0 {
        return Ok(0);
    }
    // The real driver packs small allocations, so they need not start on a page.
    let offset = if len < 1 << 20 { 512 } else { 0 };
    let (access, sharing) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    let sharing = if kind == Kind::Device { sharing } else { sharing | libc::MAP_POPULATE };
    // SAFETY: the kernel chooses the address.
    let base = unsafe { libc::mmap(std::ptr::null_mut(), len + offset, access, sharing, -1, 0) };
    require(base != libc::MAP_FAILED, OUT_OF_MEMORY)?;
    world.memory.insert(base as usize + offset, Allocation { kind, len, flags, context, devices: u64::MAX });
    Ok(base as usize + offset)
}

fn free(mut world: Locked, kind: Kind, address: usize, unknown: i32) -> Result {
    // Host memory is freed without a current context too.
    match world.current() {
        Err(INVALID_CONTEXT) if matches!(kind, Kind::Allocated | Kind::Registered) => {}
        current => _ = current?,
    }
    world.forbid_under_capture()?;
    if address == 0 && kind == host_alloc_kind() {
        return Ok(());
    }
    let (start, allocation) = world.memory_at(address).ok_or(unknown)?;
    require(start == address && allocation.kind == kind, INVALID_VALUE)?;
    let waits = match kind {
        Kind::Registered => setting("SIM_UNREGISTER_WAITS", 1) != 0 && !walks_host_page_tables(),
        Kind::Allocated => setting("SIM_FREE_HOST_WAITS", 1) != 0 && !walks_host_page_tables(),
        _ => setting("SIM_FREE_WAITS", 1) != 0,
    };
    if waits { drain(world, None) } else { world }.remove_memory(address);
    Ok(())
}

driver_calls! {
    fn cuMemAlloc_v2(world, address: *mut usize, len: usize) {
        require(len > 0, INVALID_VALUE)?;
        allocate(world, Kind::Device, len, 0).map(|made| *address = made)
    }

    fn cuMemAllocManaged(world, address: *mut usize, len: usize, _flags: u32) {
        require(len > 0, INVALID_VALUE)?;
        allocate(world, Kind::Managed, len, 0).map(|made| *address = made)
    }

    fn cuMemFree_v2(world, address: usize) {
        let is_managed = world.memory_at(address).is_some_and(|(_, it)| it.kind == Kind::Managed);
        free(world, if is_managed { Kind::Managed } else { Kind::Device }, address, INVALID_VALUE)
    }

    fn cuMemHostAlloc(world, address: *mut usize, len: usize, flags: u32) {
        require(flags < 8, INVALID_VALUE)?;
        world.check_pin_limit(len)?;
        allocate(world, host_alloc_kind(), len, flags).map(|made| *address = made)
    }

    fn cuMemAllocHost_v2(world, address: *mut usize, len: usize) {
        world.check_pin_limit(len)?;
        allocate(world, host_alloc_kind(), len, 0).map(|made| *address = made)
    }

    fn cuMemGetAddressRange_v2(world, start: *mut usize, len: *mut usize, address: usize) {
        world.current()?;
        (*start, *len) = (0, 0);
        world.memory_at(address).map(|(base, found)| (*start, *len) = (base, found.len)).ok_or(NOT_FOUND)
    }

    fn cuMemFreeHost(world, address: usize) {
        free(world, host_alloc_kind(), address, INVALID_VALUE)
    }

    fn cuMemHostRegister_v2(world, address: usize, len: usize, flags: u32) {
        let (context, range) = (world.owner(world.current()?), address..address + len);
        world.forbid_under_capture()?;
        require(!is_confidential(), NOT_SUPPORTED)?;
        require(len > 0 && flags & !(3 | READ_ONLY) == 0, INVALID_VALUE)?;
        require(len < 512 << 30, INVALID_VALUE)?;
        if let Some((_, other)) = world.memory_in(&range) {
            return Err(if other.kind == Kind::Registered { HOST_MEMORY_ALREADY_REGISTERED } else { INVALID_VALUE });
        }
        let pages = address & !4095..range.end.next_multiple_of(4096);
        let differs = |other: &Allocation| other.kind == Kind::Registered && other.is_read_only() != (flags & READ_ONLY != 0);
        let mut neighbours = world.memory.range(..pages.end).rev().take_while(|(start, it)| *start + it.len > pages.start);
        require(!neighbours.any(|(_, other)| differs(other)), INVALID_VALUE)?;
        let needs_no_write = flags & READ_ONLY != 0 || walks_host_page_tables();
        require(protection(&range).is_some_and(|writable| writable || needs_no_write), INVALID_VALUE)?;
        world.check_pin_limit(len)?;
        world.memory.insert(address, Allocation { kind: Kind::Registered, len, flags, context, devices: u64::MAX });
        Ok(())
    }

    fn cuMemHostUnregister(world, address: usize) {
        free(world, Kind::Registered, address, HOST_MEMORY_NOT_REGISTERED)
    }

    fn cuMemHostGetDevicePointer_v2(world, device_address: *mut usize, address: usize, _flags: u32) {
        world.current()?;
        let (start, found) = world.memory_at(address).filter(|(_, it)| !it.is_on_device()).ok_or(INVALID_VALUE)?;
        // For mapped memory the real driver drops the offset.
        *device_address = if found.context == 0 { start } else { found.device_address(start, address) };
        Ok(())
    }

    fn cuMemHostGetFlags(world, flags: *mut u32, address: usize) {
        world.current()?;
        let (_, found) = world.memory_at(address).filter(|(_, found)| !found.is_on_device()).ok_or(INVALID_VALUE)?;
        *flags = found.flags | DEVICE_MAP;
        Ok(())
    }

    // An unknown address is no error, and reads as zeroes.
    fn cuPointerGetAttributes(world, count: u32, attributes: *const i32, values: *const *mut c_void, address: usize) {
        let found = world.memory_at(address);
        let known = |value: &dyn Fn(usize, Allocation) -> usize| found.map_or(0, |(start, it)| value(start, it));
        // An address in a reservation has that as its range, mapped or not.
        let reserved = world.reservations.range(..=address).next_back().filter(|(base, len)| address < *base + *len);
        let (base, len) = reserved.map(|(&base, &len)| (base, len)).or(found.map(|(at, it)| (at, it.len))).unwrap_or_default();
        for index in 0..count as usize {
            let (narrow, wide) = ((*values.add(index)).cast::<u32>(), (*values.add(index)).cast::<usize>());
            match *attributes.add(index) {
                1 => *wide = known(&|_, it| it.context),
                2 => *narrow = known(&|_, it| if it.is_on_device() { 2 } else { 1 }) as u32,
                3 => *wide = known(&|start, it| it.device_address(start, address)),
                8 => *narrow = known(&|_, it| (it.kind == Kind::Managed).into()) as u32,
                9 => *narrow = known(&|_, it| world.context(it.context).map_or(0, |it| it.device as usize)) as u32,
                11 => *wide = base,
                12 => *wide = len,
                16 => *narrow = known(&|_, it| if it.is_read_only() { 1 } else { 3 }) as u32,
                18 if cfg!(feature = "modern") => *wide = known(&|_, it| it.len),
                19 if cfg!(feature = "modern") => *wide = known(&|start, _| start),
                _ => return Err(INVALID_VALUE),
            }
        }
        Ok(())
    }
}
