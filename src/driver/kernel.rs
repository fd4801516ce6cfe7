//! Loading kernels from PTX.

use super::context::Context;
use crate::base::error::Result;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

/// A loaded kernel. Its module is never unloaded, since a graph may launch it at any later time.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub context: Context,
    function: usize,
}

impl Kernel {
    /// Loads the kernel `name` into `context`. This waits for running kernels.
    pub fn load(context: Context, ptx: &CStr, name: &CStr) -> Result<Self> {
        let (_entered, table) = (context.enter()?, context.table());
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the image is a C string, and the other pointer is to a live handle.
        unsafe { table.cuModuleLoadData(&mut module, ptx.as_ptr().cast()) }.check()?;
        // SAFETY: the module is loaded, the name is a C string, and the other pointer is to a live handle.
        if let Err(error) = unsafe { table.cuModuleGetFunction(&mut function, module, name.as_ptr()) }.check() {
            // SAFETY: nothing has used the module.
            let _ = unsafe { table.cuModuleUnload(module) };
            return Err(error);
        }
        Ok(Self { context, function: function as usize })
    }

    pub(super) fn function(&self) -> *mut c_void {
        self.function as *mut c_void
    }
}
