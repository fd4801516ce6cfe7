//! Checks the memory under a layout, and keeps what its copies need to know of it.

#![forbid(unsafe_code)]

use super::shape::{Plane, Shape};
use crate::base::error::{Error, Kind, Result, ensure, error};
use crate::copy::lookup::FullLookup;
use crate::copy::validator::{HostKind, List, Validator};
use crate::driver::{Device, Direction, Driver, EnteredStream};
use crate::fence::Fence;
use std::ops::Range;

pub struct Placement {
    /// The planes with the host addresses that a kernel uses, or `None` if a kernel cannot reach one of them.
    pub for_kernel: Option<Vec<Plane>>,
    /// The host addresses at which another allocation begins within a plane, in order. One driver call cannot copy
    /// across one.
    pub host_boundaries: Vec<usize>,
    /// For each plane that has bytes, the driver's allocations around its first block: on the host, and on the GPU.
    pub allocations: Vec<[usize; 2]>,
    /// Why an upload, and a download, is refused: part of its destination is read-only.
    read_only: [Option<Error>; 2],
}

/// A checked range of host memory.
#[derive(Clone)]
struct HostRange {
    range: Range<usize>,
    /// What a kernel adds to its addresses, wrapping, if that is the same throughout.
    kernel_offset: Option<usize>,
}

struct Checker<'a> {
    validator: Validator<FullLookup<'a>>,
    stream: &'a EnteredStream,
    gpu: Device,
    placement: Placement,
    /// The planes of a block-major cache cover nearly the same range, which is checked only once.
    /// The index of the plane that is being checked.
    plane: usize,
    last_host: HostRange,
}

impl Placement {
    /// Checks every range of `shape`, and adds `hold` to the memory of ours that they lie in. `stream` is of the
    /// primary context of `gpu`.
    pub fn of(
        shape: &Shape,
        driver: &'static Driver,
        stream: &EnteredStream,
        gpu: Device,
        hold: &Fence,
    ) -> Result<Self> {
        let mut checker = Checker {
            validator: Validator::new(FullLookup::new(driver, stream), false, List::new()),
            stream,
            gpu,
            placement: Self {
                for_kernel: Some(Vec::new()),
                host_boundaries: Vec::new(),
                allocations: Vec::new(),
                read_only: [None, None],
            },
            plane: 0,
            last_host: HostRange { range: 0..0, kernel_offset: None },
        };
        shape.check_planes(|index, plane| checker.check_plane(shape, index, plane))?;
        checker.validator.add_use(hold);
        let mut placement = checker.placement;
        placement.host_boundaries.sort_unstable();
        placement.host_boundaries.dedup();
        Ok(placement)
    }

    pub fn check_writable(&self, direction: Direction) -> Result<()> {
        self.read_only[direction as usize].clone().map_or(Ok(()), Err)
    }
}

impl Checker<'_> {
    fn check_plane(&mut self, shape: &Shape, index: usize, plane: &Plane) -> Result<()> {
        self.plane = index;
        let (host, device) = (shape.host_range(plane), shape.device_range(plane));
        let kernel_offset = self.check_host(host.clone()).map_err(|error| {
            error
                .during("host")
                .advise(format_args!("host_blocks and host_stride make the plane {} bytes long", host.len()))
        })?;
        let check_device =
            |this: &mut Self, direction| this.validator.check_gpu_end(device.start, device.len(), direction);
        let gpu_end = self.check_both_ways(Direction::Up, check_device).map_err(|error| error.during("device"))?;
        if let Some(attributes) = self.stream.locate(plane.device)?
            && let Some(owner) = attributes.device
        {
            ensure!(
                owner == self.gpu || attributes.managed,
                InvalidArgument,
                "device: {:#x} is memory of GPU {owner}, but the copier is for GPU {}",
                plane.device,
                self.gpu
            );
        }
        let host_allocation = self.stream.locate(plane.host)?.map_or(0, |attributes| attributes.allocation);
        self.placement.allocations.push([host_allocation, gpu_end.allocation]);
        match (&mut self.placement.for_kernel, kernel_offset) {
            (Some(planes), Some(offset)) if gpu_end.kernel_reaches => {
                planes.push(Plane { host: plane.host.wrapping_add(offset), ..*plane });
            }
            (planes, _) => *planes = None,
        }
        Ok(())
    }

    /// Runs `check` for the direction that writes a range. If that fails only because the range is read-only, the
    /// layout serves the other direction alone.
    fn check_both_ways<T>(
        &mut self,
        writing: Direction,
        check: impl Fn(&mut Self, Direction) -> Result<T>,
    ) -> Result<T> {
        match check(self, writing) {
            Err(refusal) if refusal.kind() == Kind::InvalidArgument => {
                let checked = check(self, if writing == Direction::Up { Direction::Down } else { Direction::Up })?;
                self.placement.read_only[writing as usize] =
                    Some(refusal.during(format_args!("planes[{}]", self.plane)));
                Ok(checked)
            }
            outcome => outcome,
        }
    }

    /// Returns the range's [`HostRange::kernel_offset`].
    fn check_host(&mut self, range: Range<usize>) -> Result<Option<usize>> {
        let last = self.last_host.clone();
        if !last.range.contains(&range.start) {
            let kernel_offset = self.check_host_from(&range, 0)?;
            self.last_host = HostRange { range, kernel_offset };
        } else if range.end > last.range.end {
            // The last byte is checked again, so that the validator sees the step from it to the next.
            let kernel_offset = self.check_host_from(&range, last.range.end - 1 - range.start)?;
            let kernel_offset = kernel_offset.filter(|_| kernel_offset == last.kernel_offset);
            self.last_host = HostRange { range: last.range.start..range.end, kernel_offset };
        }
        Ok(self.last_host.kernel_offset)
    }

    /// Checks all but the first `skipped` bytes of `range`, and returns their [`HostRange::kernel_offset`].
    fn check_host_from(&mut self, range: &Range<usize>, skipped: usize) -> Result<Option<usize>> {
        self.check_both_ways(Direction::Down, |this, direction| {
            let (mut done, mut previous) = (skipped, None);
            while done < range.len() {
                let (address, part) =
                    (range.start + done, this.validator.check_host_part(range.start, range.len(), done, direction)?);
                let HostKind::Pinned { allocation, kernel_address } = part.kind else {
                    let remedy = "use pinned_alloc or pinned_register, and check the stride and host_blocks";
                    return Err(error!(InvalidArgument, "{address:#x} is pageable, and has to be pinned; {remedy}"));
                };
                let mut offset = kernel_address.map(|in_kernel| in_kernel.get().wrapping_sub(address));
                if let Some((previous_allocation, previous_offset)) = previous {
                    if allocation != previous_allocation {
                        this.placement.host_boundaries.push(address);
                    }
                    offset = offset.filter(|_| offset == previous_offset);
                }
                previous = Some((allocation, offset));
                done += part.len;
            }
            Ok(previous.and_then(|(_, offset)| offset))
        })
    }
}
