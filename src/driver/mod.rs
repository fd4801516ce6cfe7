//! The CUDA driver, loaded at first use. Every call leaves the thread's context and capture mode as it found them.

mod about;
mod context;
pub mod copy;
mod drain;
pub mod host;
pub mod pointer;
pub mod stream;
mod table;
pub mod vmm;

pub use context::Context;
pub use table::code;

use crate::base::error::{Error, Kind, Result, ensure, error};
use crate::base::log;
use crate::base::sync::Unpoisoned;
use crate::os::{self, library::Library, numa};
use std::sync::{Mutex, OnceLock};
use table::Table;

/// A GPU's ordinal, which the driver also takes as its handle.
pub type Device = i32;

const HOST_NUMA_ID: i32 = 134;

pub struct Driver {
    table: Table,
    /// For each GPU, its primary context once we have retained it.
    primaries: Vec<Mutex<Option<Context>>>,
    nodes: OnceLock<Vec<Option<i32>>>,
    keeps_addresses: OnceLock<bool>,
}

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

/// The driver. The error's kind is `NoDriver` if this process will never have a usable one.
pub fn get() -> Result<&'static Driver> {
    static LOADING: Mutex<()> = Mutex::new(());
    if DRIVER.get().is_none() {
        let _alone = LOADING.lock().unpoisoned();
        if DRIVER.get().is_none() {
            match Driver::load() {
                // A stream callback may not call the driver, which says nothing about later calls.
                Err(error) if error.cuda_code() == code::NOT_PERMITTED => return Err(error),
                Err(error) if os::lacks_descriptors() && has_device_file() => {
                    return Err(error.with_kind(Kind::OutOfMemory).advise("no descriptor is free; raise `ulimit -n`"));
                }
                loaded => drop(DRIVER.set(loaded.map_err(absent))),
            }
        }
    }
    DRIVER.wait().as_ref().map_err(Clone::clone)
}

/// The driver, or `None` on a machine without a usable GPU.
#[inline]
pub fn if_present() -> Result<Option<&'static Driver>> {
    match DRIVER.get() {
        Some(loaded) => Ok(loaded.as_ref().ok()),
        None => get().map(Some).or_else(|error| if error.kind() == Kind::NoDriver { Ok(None) } else { Err(error) }),
    }
}

pub fn if_loaded() -> Option<&'static Driver> {
    DRIVER.get()?.as_ref().ok()
}

/// Whether the machine shows a GPU, natively or under WSL2. Looking takes no descriptor.
fn has_device_file() -> bool {
    ["/dev/nvidiactl", "/dev/dxg"].iter().any(|path| std::path::Path::new(path).exists())
}

fn absent(cause: Error) -> Error {
    let error = cause.with_kind(Kind::NoDriver).during("there is no usable CUDA GPU");
    log::warn(format_args!("{error}; memory is locked by the OS instead"));
    error
}

impl Driver {
    fn load() -> Result<Self> {
        // SAFETY: this name is the CUDA driver's. `libcuda.so` would be the toolkit's stub on many machines.
        let library = unsafe { Library::open(c"libcuda.so.1") }.map_err(|reason| error!(NoDriver, "{reason}"))?;
        // SAFETY: as above.
        let table = unsafe { Table::load(&library) }.map_err(|call| error!(NoDriver, "the driver lacks {call}"))?;
        let mut count = 0;
        // SAFETY: the one pointer is to a live integer.
        unsafe {
            table.cuInit(0).check()?;
            table.cuDeviceGetCount(&mut count).check()?;
        }
        ensure!(count > 0, NoDriver, "the driver sees no device");
        let primaries = (0..count).map(|_| Mutex::default()).collect();
        Ok(Self { table, primaries, nodes: OnceLock::new(), keeps_addresses: OnceLock::new() })
    }

    pub fn devices(&self) -> std::ops::Range<Device> {
        0..self.primaries.len() as Device
    }

    /// For each GPU, the nearest NUMA node that has memory, where that is known.
    pub fn nodes(&self) -> Result<&[Option<i32>]> {
        if let Some(nodes) = self.nodes.get() {
            return Ok(nodes);
        }
        let found = self.devices().map(|device| self.node(device)).collect::<Result<_>>()?;
        Ok(self.nodes.get_or_init(|| found))
    }

    fn node(&self, device: Device) -> Result<Option<i32>> {
        let node = match self.attribute(device, HOST_NUMA_ID) {
            Err(error) if error.cuda_code() == code::INVALID_VALUE => numa::node_of_pci_device(&self.bus_id(device)),
            node => Some(node?),
        };
        Ok(node.filter(|node| numa::nodes().contains(node)))
    }

    /// Whether every GPU finds registered memory at its host address. On WSL2 it has another. The answer is cached.
    #[inline]
    pub fn registered_memory_keeps_its_address(&self) -> Result<bool> {
        match self.keeps_addresses.get() {
            Some(&known) => Ok(known),
            None => self.ask_about_addresses().inspect(|&answer| _ = self.keeps_addresses.set(answer)),
        }
    }

    #[cold]
    fn ask_about_addresses(&self) -> Result<bool> {
        const CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: i32 = 91;
        for device in self.devices() {
            if self.attribute(device, CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn attribute(&self, device: Device, attribute: i32) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { self.table.cuDeviceGetAttribute(&mut value, attribute, device) }.check().map(|()| value)
    }
}
