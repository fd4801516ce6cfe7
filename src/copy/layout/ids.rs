//! The ids of one call. Those in host memory are checked and consumed here, and the kernel reads the others.

use crate::base::bookkeeping;
use crate::base::error::{Error, Result, ensure, error};
use crate::copy::lookup::FullLookup;
use crate::copy::span::SpanKind;
use crate::copy::validator::{Validator, check_range};
use crate::driver::Direction;

const NAMES: [&str; 2] = ["host_ids", "device_ids"];
const LIMIT_NAMES: [&str; 2] = ["host_blocks", "device_blocks"];
/// What takes the place of a pair with a negative id.
const SKIPPED: [i32; 2] = [-1; 2];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IdSize {
    Four = 4,
    Eight = 8,
}

/// The address of an array of signed ids.
#[derive(Clone, Copy)]
pub enum IdArray {
    /// The CPU can read it.
    Slice(usize),
    /// It is in memory of any kind. The kernel reads GPU and managed memory, and the CPU all other.
    Anywhere(usize),
}

/// The pairs of blocks that one call copies.
#[derive(Clone, Copy)]
pub struct Pairs {
    /// The numbers of the host's blocks, and of the GPU's.
    pub ids: [IdArray; 2],
    pub id_size: IdSize,
    pub count: usize,
}

/// [`Pairs`], once the arrays in host memory are no longer needed.
pub struct CheckedPairs {
    /// For each array, its address if the kernel has to read it.
    pub on_gpu: [Option<usize>; 2],
    /// The ids from host memory, with 0 in the place of the others. Both of a pair are in range, or both are -1. It is
    /// empty if both arrays are on the GPU.
    pub consumed: Vec<[i32; 2]>,
    pub id_size: IdSize,
    pub count: usize,
    /// The number of pairs that are not known to be skipped.
    pub copied: usize,
}

impl Pairs {
    /// `limits` are the numbers of blocks at the two ends. The validator notes the arrays that are on the GPU.
    ///
    /// # Safety
    /// An array in host memory that is mapped is readable, and is not written during the call.
    pub unsafe fn check(self, limits: [usize; 2], validator: &mut Validator<FullLookup>) -> Result<CheckedPairs> {
        let Self { ids, id_size, count } = self;
        ensure!(count <= u32::MAX as usize, InvalidArgument, "count is {count}; check how it was computed");
        let (mut on_gpu, mut on_host) = ([None; 2], [None; 2]);
        for end in 0..2 {
            let (IdArray::Slice(address) | IdArray::Anywhere(address)) = ids[end];
            let is_on_gpu = matches!(ids[end], IdArray::Anywhere(_))
                && self.is_on_gpu(address, validator).map_err(|error| error.during(NAMES[end]))?;
            (if is_on_gpu { &mut on_gpu } else { &mut on_host })[end] = Some(address);
        }
        let mut checked = CheckedPairs { on_gpu, consumed: Vec::new(), id_size, count, copied: count };
        if on_host != [None; 2] {
            bookkeeping::check_list(count, size_of_val(&SKIPPED))?;
            checked.consumed.try_reserve_exact(count).map_err(|_| bookkeeping::exhausted())?;
            // SAFETY: the arrays are mapped, and the rest is passed on to the caller.
            unsafe {
                match id_size {
                    IdSize::Four => checked.consume::<i32>(on_host, limits),
                    IdSize::Eight => checked.consume::<i64>(on_host, limits),
                }
            }?;
        }
        Ok(checked)
    }

    /// Checks the range of one array, and returns whether it is the kernel that reads it.
    fn is_on_gpu(&self, address: usize, validator: &mut Validator<FullLookup>) -> Result<bool> {
        let (size, len) = (self.id_size as usize, self.count * self.id_size as usize);
        check_range(address, len)?;
        let Some(kind @ (SpanKind::Gpu | SpanKind::Managed)) = validator.kind_at(address)? else {
            validator.check_host_array(address..address + len)?;
            return Ok(false);
        };
        ensure!(address.is_multiple_of(size), InvalidArgument, "{address:#x} is not aligned to the id_size of {size}");
        let gpu_end = validator.check_gpu_end(address, len, Direction::Down)?;
        ensure!(
            gpu_end.kernel_reaches || kind == SpanKind::Managed || validator.is_graph_memory(address)?,
            InvalidArgument,
            "{address:#x} is memory of another GPU or context than the stream's"
        );
        Ok(true)
    }
}

impl CheckedPairs {
    /// # Safety
    /// Each array holds `self.count` ids.
    unsafe fn consume<Id: Into<i64>>(&mut self, arrays: [Option<usize>; 2], limits: [usize; 2]) -> Result<()> {
        for index in 0..self.count {
            // SAFETY: passed on to the caller.
            let read = |array| unsafe { (array as *const Id).add(index).read_unaligned() }.into();
            let ids: [i64; 2] = [arrays[0].map_or(0, read), arrays[1].map_or(0, read)];
            if ids[0] < 0 || ids[1] < 0 {
                self.consumed.push(SKIPPED);
                self.copied -= 1;
            } else if (ids[0] as usize) < limits[0] && (ids[1] as usize) < limits[1] {
                self.consumed.push([ids[0] as i32, ids[1] as i32]);
            } else {
                return Err(out_of_range(index, ids, limits));
            }
        }
        Ok(())
    }

    pub fn needs_kernel(&self) -> bool {
        self.on_gpu != [None; 2]
    }

    /// Returns the pairs to copy. All the ids were in host memory.
    pub fn iter(&self) -> impl Iterator<Item = [usize; 2]> + Clone {
        self.consumed.iter().filter(|&&pair| pair != SKIPPED).map(|pair| pair.map(|id| id as usize))
    }
}

#[cold]
fn out_of_range(index: usize, ids: [i64; 2], limits: [usize; 2]) -> Error {
    let end = usize::from((ids[0] as usize) < limits[0]);
    let error =
        error!(InvalidArgument, "{}[{index}] is {}, but {} is {}", NAMES[end], ids[end], LIMIT_NAMES[end], limits[end]);
    if ids[end] > u32::MAX.into() { error.advise("if the ids are int32_t, set id_size to 4") } else { error }
}
