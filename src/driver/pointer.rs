//! What the driver knows about an address.

use super::{Context, Device, Driver, code};
use crate::base::error::Result;
use cudarc::driver::sys::{CUmemorytype, CUpointer_attribute as Attribute};
use std::ffi::c_void;
use std::ops::Range;

// cudarc has these only when it is built for a late enough CUDA.
const ACCESS_FLAGS: i32 = 16;
const MAPPING_SIZE: i32 = 18;
const MAPPING_BASE: i32 = 19;
const READ_WRITE: usize = 3;

/// GPU memory, or host memory that is pinned, by anyone.
#[derive(Clone, Default)]
pub struct Known {
    /// The addresses around it that are all alike.
    pub range: Range<usize>,
    /// The start of the allocation, registration or reservation that it is part of. One copy cannot span two.
    pub allocation: usize,
    /// For GPU memory, whose it is.
    pub device: Option<Device>,
    /// Managed memory counts as GPU memory, but can be either end of a copy.
    pub managed: bool,
    pub read_only: bool,
    /// Where the context's kernels find `range`, if they are sure to reach it without a fault.
    pub for_kernels: Option<usize>,
}

impl Known {
    /// Whether it can be the host's end of a copy.
    #[inline]
    pub fn suits_the_host(&self) -> bool {
        self.device.is_none() || self.managed
    }
}

const ATTRIBUTES: [i32; 10] = [
    Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE as i32,
    Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR as i32,
    Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE as i32,
    Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL as i32,
    Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED as i32,
    Attribute::CU_POINTER_ATTRIBUTE_CONTEXT as i32,
    Attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER as i32,
    ACCESS_FLAGS,
    MAPPING_BASE,
    MAPPING_SIZE,
];
const ON_HOST: usize = CUmemorytype::CU_MEMORYTYPE_HOST as usize;

impl Driver {
    /// The first `count` of [`ATTRIBUTES`]. An address that it does not know has the type 0.
    #[inline]
    fn ask(&self, address: usize, count: u32) -> Result<[usize; 10]> {
        // Each answer has 4 or 8 bytes, and both architectures are little-endian.
        let (mut attributes, mut answers) = (ATTRIBUTES, [0, 0, 0, 0, 0, 0, 0, READ_WRITE, 0, 0]);
        let mut places = answers.each_mut().map(|answer| std::ptr::from_mut(answer).cast::<c_void>());
        // SAFETY: the driver only looks the address up, and there is a place for each attribute.
        unsafe { self.table.cuPointerGetAttributes(count, attributes.as_mut_ptr(), places.as_mut_ptr(), address as _) }
            .check()?;
        Ok(answers)
    }

    /// The pinned allocation around `address`, or `None` if the driver does not know it. The range is empty for GPU
    /// memory, and for addresses that are only reserved. It needs no context.
    #[inline]
    pub fn host_range(&self, address: usize) -> Result<Option<Range<usize>>> {
        let [kind, start, len, ..] = self.ask(address, 3)?;
        Ok((kind != 0 || len != 0).then_some(if kind == ON_HOST { start..start + len } else { 0..0 }))
    }
}

impl Context {
    /// `None` for pageable memory, and for no memory at all. The context is current.
    pub(super) fn locate_entered(&self, address: usize) -> Result<Option<Known>> {
        let answers = self.driver.ask(address, 10).or_else(|error| match error.cuda_code() {
            // An old driver lacks the last two, and an older one the last three.
            code::INVALID_VALUE => self.driver.ask(address, 8).or_else(|_| self.driver.ask(address, 7)),
            _ => Err(error),
        })?;
        let [kind, start, len, ordinal, managed, context, for_kernels, access, mapping, mapping_len] = answers;
        let mut range = start..start + len;
        if mapping_len > 0 {
            range = range.start.max(mapping)..range.end.min(mapping + mapping_len);
        }
        if kind == 0 || !range.contains(&address) {
            return Ok(None);
        }
        let on_device = kind != ON_HOST || managed != 0;
        let foreign = on_device && context != 0 && context != self.handle;
        let reachable = for_kernels != 0 && access != 0 && managed == 0 && !foreign;
        Ok(Some(Known {
            allocation: start,
            device: on_device.then_some(ordinal as Device),
            managed: managed != 0,
            read_only: access != 0 && access != READ_WRITE,
            for_kernels: reachable.then(|| for_kernels - (address - range.start)),
            range,
        }))
    }

    pub fn locate(&self, address: usize) -> Result<Option<Known>> {
        let _entered = self.enter()?;
        self.locate_entered(address)
    }
}
