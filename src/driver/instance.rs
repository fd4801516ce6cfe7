//! The process's one [`Driver`]: loading it, its GPUs, and their primary contexts.

use super::capabilities::Capabilities;
use super::capture::Capture;
use super::context::{self, Context};
use super::failure::Failure;
use super::pointer;
use super::table::{Device, DeviceAttribute, Table};
use crate::base::error::{Error, Kind, Result, ensure};
use crate::base::log;
use crate::base::sync::Unpoisoned;
use crate::os::{numa, system};
use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

/// The loaded and initialised CUDA driver.
pub struct Driver {
    table: Table,
    capabilities: Capabilities,
    /// For each GPU, its primary context once we have retained it.
    primaries: Vec<Mutex<Option<Context>>>,
    nodes: OnceLock<Vec<Option<i32>>>,
}

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

/// Returns the driver, and loads it at the first call. Fails with `NoDriver` if this process will never have a usable
/// one. After any other failure, the next call tries again.
pub fn get() -> Result<&'static Driver> {
    static LOADING: Mutex<()> = Mutex::new(());
    if DRIVER.get().is_none() {
        let _loading = LOADING.lock().unpoisoned();
        if DRIVER.get().is_none() {
            match Driver::load() {
                Err(error) if Failure::InStreamCallback.caused(&error) => return Err(error),
                Err(error) if system::is_out_of_descriptors() && has_device_file() => {
                    return Err(error.with_kind(Kind::OutOfMemory).advise("no descriptor is free; raise `ulimit -n`"));
                }
                loaded => drop(DRIVER.set(loaded.map_err(report_no_driver))),
            }
        }
    }
    DRIVER.wait().as_ref().map_err(Clone::clone)
}

/// Like [`get`], but returns `None` on a machine without a usable GPU.
#[inline]
pub fn if_present() -> Result<Option<&'static Driver>> {
    if let Some(loaded) = DRIVER.get() {
        return Ok(loaded.as_ref().ok());
    }
    match get() {
        Ok(driver) => Ok(Some(driver)),
        Err(error) if error.kind() == Kind::NoDriver => Ok(None),
        Err(error) => Err(error),
    }
}

/// Returns the driver if an earlier call has loaded it.
pub fn if_loaded() -> Option<&'static Driver> {
    DRIVER.get()?.as_ref().ok()
}

/// Returns whether the machine has a GPU's device file, natively or under WSL2. It needs no descriptor.
fn has_device_file() -> bool {
    ["/dev/nvidiactl", "/dev/dxg"].iter().any(|path| std::path::Path::new(path).exists())
}

fn report_no_driver(cause: Error) -> Error {
    let error = cause.with_kind(Kind::NoDriver).during("there is no usable CUDA GPU");
    log::warn(format_args!("{error}; memory is locked by the OS instead"));
    error
}

impl Driver {
    fn load() -> Result<Self> {
        let (table, mut count) = (Table::load()?, 0);
        // SAFETY: it takes no pointer.
        unsafe { table.cuInit(0) }.check()?;
        // SAFETY: the pointer is to a live integer.
        unsafe { table.cuDeviceGetCount(&mut count) }.check()?;
        ensure!(count > 0, NoDriver, "the driver sees no device");
        let capabilities = Capabilities::new(table.clone(), 0..count);
        let primaries = (0..count).map(|_| Mutex::default()).collect();
        Ok(Self { table, capabilities, primaries, nodes: OnceLock::new() })
    }

    #[inline]
    pub(super) fn table(&self) -> &Table {
        &self.table
    }

    #[inline]
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// Returns the major and minor version of the newest CUDA that it supports. This is for display: to make a
    /// decision, use [`Self::capabilities`].
    pub fn version(&self) -> Option<(i32, i32)> {
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        let known = unsafe { self.table.cuDriverGetVersion(&mut version) }.is_ok();
        known.then_some((version / 1000, version % 1000 / 10))
    }

    pub fn devices(&self) -> Range<Device> {
        0..self.primaries.len() as Device
    }

    /// Returns a GPU's product name, or an empty string if the query fails.
    pub fn name(&self, device: Device) -> String {
        // SAFETY: the driver is told the buffer's size.
        read_string(|buffer, len| _ = unsafe { self.table.cuDeviceGetName(buffer, len, device) })
    }

    /// Returns a GPU's PCI bus id, or an empty string if the query fails.
    pub fn bus_id(&self, device: Device) -> String {
        // SAFETY: the driver is told the buffer's size.
        read_string(|buffer, len| _ = unsafe { self.table.cuDeviceGetPCIBusId(buffer, len, device) })
    }

    /// Returns, for each GPU, the nearest NUMA node that has memory, where that is known.
    pub fn nodes(&self) -> Result<&[Option<i32>]> {
        if let Some(nodes) = self.nodes.get() {
            return Ok(nodes);
        }
        let found = self.devices().map(|device| self.node(device)).collect::<Result<_>>()?;
        Ok(self.nodes.get_or_init(|| found))
    }

    fn node(&self, device: Device) -> Result<Option<i32>> {
        let node = match self.table.attribute(device, DeviceAttribute::HostNumaId) {
            // Drivers before CUDA 12.2 lack the attribute.
            Err(error) if Failure::InvalidValue.caused(&error) => numa::node_of_pci_device(&self.bus_id(device)),
            node => Some(node?),
        };
        Ok(node.filter(|node| numa::nodes().contains(node)))
    }

    /// Returns the handle of this thread's current context, or 0. It is far cheaper than [`Self::current_device`].
    #[inline]
    pub fn current_handle(&self) -> usize {
        let mut context = null_mut();
        // SAFETY: the pointer is to a live handle, which a failure leaves NULL.
        let _ = unsafe { self.table.cuCtxGetCurrent(&mut context) };
        context as usize
    }

    /// Returns the GPU of this thread's current context.
    pub fn current_device(&self) -> Option<Device> {
        let mut device = 0;
        // SAFETY: the pointer is to a live integer.
        let found = self.current_handle() != 0 && unsafe { self.table.cuCtxGetDevice(&mut device) }.is_ok();
        found.then_some(device)
    }

    /// Returns the current GPU, or else one that the process already uses, or else the first.
    pub fn default_device(&self) -> Device {
        if let Some(current) = self.current_device() {
            return current;
        }
        self.devices().find(|&device| context::is_primary_active(&self.table, device).unwrap_or(false)).unwrap_or(0)
    }

    /// Returns a GPU's primary context. It is retained at the first call, and again after a reset.
    pub fn primary(&'static self, device: Device) -> Result<Context> {
        let slot = &self.primaries[device as usize];
        let retained = *slot.lock().unpoisoned();
        if let Some(primary) = retained
            && !primary.is_gone()?
        {
            return Ok(primary);
        }
        let primary = Context::retain_primary(&self.table, device)?;
        *slot.lock().unpoisoned() = Some(primary);
        Ok(primary)
    }

    /// Returns the primary context of every GPU on which it is active.
    pub fn active_primaries(&'static self) -> Result<Vec<Context>> {
        let mut contexts = Vec::new();
        for device in self.devices() {
            if context::is_primary_active(&self.table, device)? {
                contexts.push(self.primary(device)?);
            }
        }
        Ok(contexts)
    }

    /// Returns this thread's current context or, if that is a green one, the primary context behind it.
    pub fn current_full_context(&'static self) -> Result<Option<Context>> {
        let Some(current) = Context::current(&self.table)? else { return Ok(None) };
        if self.primaries.iter().any(|slot| slot.lock().unpoisoned().is_some_and(|it| it.is_same(&current))) {
            return Ok(Some(current));
        }
        // Only a stream tells whether its context is green. Using the NULL stream would invalidate the capture of any
        // blocking stream, but asking for its capture status then fails harmlessly.
        // SAFETY: NULL is a default stream's handle.
        if unsafe { Capture::of(&self.table, null_mut()) }.is_ok()
            // SAFETY: as above.
            && let Ok(Some(primary)) = unsafe { context::primary_if_green(&self.table, null_mut()) }
        {
            return Context::from_handle(&self.table, primary).map(Some);
        }
        Ok(Some(current))
    }

    /// Returns the pinned allocation around `address`, or `None` if the driver does not know the address. The range is
    /// empty for GPU memory, and for addresses that are only reserved. It needs no context.
    #[inline]
    pub fn host_range(&self, address: usize) -> Result<Option<Range<usize>>> {
        pointer::host_range(&self.table, address)
    }
}

/// Returns the C string that `fill` writes to a buffer of the given size.
fn read_string(fill: impl FnOnce(*mut c_char, c_int)) -> String {
    let mut buffer = [0u8; 256];
    fill(buffer.as_mut_ptr().cast(), buffer.len() as c_int);
    CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned()
}
