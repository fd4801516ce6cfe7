//! Loading kernels from PTX.

use super::context::Context;
use crate::base::error::Result;
use crate::base::sync::Unpoisoned;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

/// A loaded kernel. Its module is never unloaded, since a graph may launch it at any later time.
#[derive(Clone, Copy)]
pub struct Kernel {
    context: Context,
    function: usize,
}

impl Kernel {
    /// Returns the kernel `name` of `context`. Loading waits for running kernels, so it is done once for each context.
    pub fn get(context: Context, ptx: &CStr, name: &'static CStr) -> Result<Self> {
        static LOADED: Mutex<Vec<(&CStr, Kernel)>> = Mutex::new(Vec::new());
        let is_wanted = |(loaded_name, kernel): &&(&CStr, Kernel)| *loaded_name == name && kernel.runs_in(&context);
        if let Some(&(_, loaded)) = LOADED.lock().unpoisoned().iter().find(is_wanted) {
            return Ok(loaded);
        }
        let kernel = Self::load(context, ptx, name)?;
        // Without an id, a context cannot be told from the one that had its handle before a reset.
        if context.has_unique_id() {
            LOADED.lock().unpoisoned().push((name, kernel));
        }
        Ok(kernel)
    }

    pub fn runs_in(&self, context: &Context) -> bool {
        self.context.is_same(context)
    }

    fn load(context: Context, ptx: &CStr, name: &CStr) -> Result<Self> {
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
