//! The planes of a layout, as the caller describes them.

#![forbid(unsafe_code)]

use crate::base::error::{Result, ensure, error};
use crate::copy::validator::check_range;
use crate::driver::{Direction, Transfer};
use std::ops::Range;

/// Every id then fits in 32 bits, with its sign.
const MAX_BLOCKS: usize = 1 << 31;

/// One array at each end. Block `i` is `size` bytes at the base plus `i` strides.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Plane {
    pub host: usize,
    pub host_stride: usize,
    pub device: usize,
    pub device_stride: usize,
    pub size: usize,
}

/// Planes whose blocks do not overlap within a plane, and whose addresses do not overflow.
pub struct Shape {
    planes: Vec<Plane>,
    host_blocks: usize,
    device_blocks: usize,
}

impl Plane {
    /// Returns the copy of one pair of blocks, whose ids are in range.
    pub fn transfer(&self, [host_id, device_id]: [usize; 2], direction: Direction) -> Transfer {
        let (host, device) = (self.host + host_id * self.host_stride, self.device + device_id * self.device_stride);
        Transfer { direction, device, host, len: self.size }
    }
}

impl Shape {
    pub fn new(planes: Vec<Plane>, host_blocks: usize, device_blocks: usize) -> Result<Self> {
        ensure!(!planes.is_empty(), InvalidArgument, "plane_count is 0; a layout needs at least one plane");
        for (name, blocks) in [("host_blocks", host_blocks), ("device_blocks", device_blocks)] {
            ensure!((1..=MAX_BLOCKS).contains(&blocks), InvalidArgument, "{name} is {blocks}; it must be 1 to 2^31");
        }
        let shape = Self { planes, host_blocks, device_blocks };
        shape.check_planes(|_, plane| {
            check_end("host", plane.host, plane.host_stride, plane.size, host_blocks)?;
            check_end("device", plane.device, plane.device_stride, plane.size, device_blocks)
        })?;
        Ok(shape)
    }

    /// Runs `check` on each plane that has bytes, and its index. An error names the plane's index.
    pub fn check_planes(&self, mut check: impl FnMut(usize, &Plane) -> Result<()>) -> Result<()> {
        for (index, plane) in self.planes.iter().enumerate().filter(|(_, plane)| plane.size > 0) {
            check(index, plane).map_err(|error| error.during(format_args!("planes[{index}]")))?;
        }
        Ok(())
    }

    pub fn planes(&self) -> &[Plane] {
        &self.planes
    }

    /// Returns the numbers of blocks on the host and on the GPU.
    pub fn blocks(&self) -> [usize; 2] {
        [self.host_blocks, self.device_blocks]
    }

    /// Returns the host addresses from the start of a plane's first block to the end of its last.
    pub fn host_range(&self, plane: &Plane) -> Range<usize> {
        plane.host..plane.host + (self.host_blocks - 1) * plane.host_stride + plane.size
    }

    /// Like [`Self::host_range`], on the GPU.
    pub fn device_range(&self, plane: &Plane) -> Range<usize> {
        plane.device..plane.device + (self.device_blocks - 1) * plane.device_stride + plane.size
    }

    /// Returns the indices of `count` planes from `first` on, or of all the rest.
    pub fn select(&self, first: usize, count: Option<usize>) -> Result<Range<usize>> {
        let all = self.planes.len();
        ensure!(first <= all, InvalidArgument, "first_plane is {first}, but the layout has {all} planes");
        let count = count.unwrap_or(all - first);
        ensure!(
            count <= all - first,
            InvalidArgument,
            "first_plane is {first} and plane_count is {count}, but the layout has {all} planes"
        );
        Ok(first..first + count)
    }
}

fn check_end(name: &str, base: usize, stride: usize, size: usize, blocks: usize) -> Result<()> {
    ensure!(
        blocks == 1 || stride >= size,
        InvalidArgument,
        "{name}_stride is {stride}, so blocks of {size} bytes would overlap; it must be the size at least"
    );
    let len = (blocks - 1).checked_mul(stride).and_then(|last| last.checked_add(size)).ok_or_else(|| {
        error!(InvalidArgument, "{blocks} blocks with a {name}_stride of {stride} run past the end of memory")
    })?;
    check_range(base, len).map_err(|error| error.during(name))
}
