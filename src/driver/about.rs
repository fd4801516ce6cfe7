//! What the driver and the GPUs are called.

use super::{Device, Driver};
use std::ffi::{CStr, c_char, c_int};

impl Driver {
    /// The newest CUDA that it serves, as its major and minor version.
    pub fn version(&self) -> Option<(i32, i32)> {
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { self.table.cuDriverGetVersion(&mut version) }.ok().then_some((version / 1000, version % 1000 / 10))
    }

    /// Empty if the driver does not tell.
    pub fn name(&self, device: Device) -> String {
        // SAFETY: the driver is told the buffer's size.
        text(|buffer, len| _ = unsafe { self.table.cuDeviceGetName(buffer, len, device) })
    }

    /// Empty if the driver does not tell.
    pub fn bus_id(&self, device: Device) -> String {
        // SAFETY: the driver is told the buffer's size.
        text(|buffer, len| _ = unsafe { self.table.cuDeviceGetPCIBusId(buffer, len, device) })
    }

    pub fn has_batch_copies(&self) -> bool {
        self.table.has_batch_copies()
    }
}

fn text(fill: impl FnOnce(*mut c_char, c_int)) -> String {
    let mut buffer = [0u8; 256];
    fill(buffer.as_mut_ptr().cast(), buffer.len() as c_int);
    CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned()
}
