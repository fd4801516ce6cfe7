//! SHIM: every item here is an old name for what its body calls.

#![allow(dead_code, non_upper_case_globals, unused_imports)]

use super::capture::Capture;
use super::context::Context;
use super::entered_stream::EnteredStream;
use super::instance::Driver;
use super::kernel::Kernel;
use super::pointer::PointerAttributes;
use super::stream::Stream;
use super::table::Device;
use super::transfer::Transfer;
use crate::base::error::Result;
use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

/// SHIM: use `Failure`.
pub mod code {
    use crate::driver::failure::Failure;
    pub use crate::driver::failure::code::*;

    pub fn is_sticky(code: i32) -> bool {
        Failure::from_code(code) == Some(Failure::GpuFault)
    }
}

impl Capture {
    pub const Ruined: Self = Self::Invalidated;
}

impl Driver {
    pub fn dates_contexts(&self) -> bool {
        self.capabilities().has_context_ids()
    }

    pub fn has_batch_copies(&self) -> bool {
        self.capabilities().has_batch_copies()
    }

    pub fn reads_pageable_memory(&self, device: Device) -> Result<bool> {
        self.capabilities().walks_host_page_tables(device)
    }
}

impl Context {
    pub fn id(&self) -> Option<u64> {
        self.unique_id()
    }

    pub fn drain(&self) -> Result<()> {
        super::drain::drain(self)
    }

    pub fn load_kernel(&self, ptx: &CStr, name: &CStr) -> Result<Kernel> {
        Kernel::load(*self, ptx, name)
    }
}

impl Stream {
    pub fn watch_graph(self) -> Result<Arc<AtomicBool>> {
        match self.active_capture()? {
            Some(capture) => capture.watch_graph(),
            None => Ok(Arc::new(AtomicBool::new(true))),
        }
    }
}

impl Transfer {
    pub fn runs_into(&self, next: &Self) -> bool {
        self.is_followed_by(next)
    }
}

impl EnteredStream {
    pub fn takes_batches(&self) -> bool {
        self.can_copy_batch()
    }
}

impl PointerAttributes {
    pub fn suits_the_host(&self) -> bool {
        self.is_host_accessible()
    }
}
