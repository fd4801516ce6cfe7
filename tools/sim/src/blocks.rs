//! What the kernel in `kernels/blocks.cu` does. It also checks what that kernel takes on trust.

use crate::world::violation;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const WORD: usize = 16;
const LANES: usize = 32;
const MAX_PLANES: usize = 512;

#[repr(C)]
#[derive(Clone, Copy)]
struct Plane {
    host: usize,
    host_stride: usize,
    device: usize,
    device_stride: usize,
    size: usize,
    first_word: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Ids {
    start: usize,
    stride: u32,
    size: u32,
    limit: i64,
}

/// The kernel's argument.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Job {
    planes: usize,
    out_of_range_ids: usize,
    host_ids: Ids,
    device_ids: Ids,
    pairs: usize,
    plane_count: u32,
    pair_words: u32,
    plane_words: u32,
    unit: u32,
    upload: u32,
    aligned: u32,
}

fn assume(condition: bool, what: &str) {
    if !condition {
        violation(&format!("the kernel for blocks was launched with {what}"));
    }
}

impl Ids {
    unsafe fn read(&self, pair: usize, reach: &impl Fn(usize, usize, bool) -> usize) -> i64 {
        let (address, size) = (self.start + pair * self.stride as usize, self.size as usize);
        assume(address.is_multiple_of(size) && self.limit <= 1 << 31, "ids that it cannot read");
        let address = reach(address, size, false);
        if size == 4 { i64::from(*(address as *const i32)) } else { *(address as *const i64) }
    }
}

impl Job {
    /// `reach` returns the host address of a range that the kernel reads or writes, or faults.
    pub unsafe fn run(&self, reach: impl Fn(usize, usize, bool) -> usize) {
        let (count, pair_words) = (self.plane_count as usize, self.pair_words as usize);
        assume(count <= MAX_PLANES && self.planes.is_multiple_of(WORD), "a table that it cannot read");
        assume((1..1 << 31).contains(&pair_words), "pairs that are empty or too long");
        assume((1..=(LANES - 1) * pair_words + 1).contains(&(self.unit as usize)), "a unit of too many pairs");
        let planes = reach(self.planes, count * size_of::<Plane>(), false) as *const Plane;
        let planes = std::slice::from_raw_parts(planes, count);
        for pair in 0..self.pairs {
            let (host_id, device_id) = (self.host_ids.read(pair, &reach), self.device_ids.read(pair, &reach));
            if host_id < 0 || device_id < 0 {
                continue;
            }
            let bad = u64::from(host_id >= self.host_ids.limit) + u64::from(device_id >= self.device_ids.limit);
            if bad == 0 {
                self.copy_pair(planes, host_id as usize, device_id as usize, &reach);
            } else if self.out_of_range_ids != 0 {
                AtomicU64::from_ptr(reach(self.out_of_range_ids, 8, true) as *mut u64).fetch_add(bad, Relaxed);
            }
        }
    }

    unsafe fn copy_pair(
        &self,
        planes: &[Plane],
        host_id: usize,
        device_id: usize,
        reach: &impl Fn(usize, usize, bool) -> usize,
    ) {
        let end_word = planes[0].first_word + self.pair_words as usize;
        for (index, plane) in planes.iter().enumerate() {
            let words = planes.get(index + 1).map_or(end_word, |next| next.first_word) - plane.first_word;
            assume(self.plane_words == 0 || words == self.plane_words as usize, "planes that differ in length");
            let (host, size) = (plane.host + host_id * plane.host_stride, plane.size);
            let device = plane.device + device_id * plane.device_stride;
            assume(size == 0 || host % WORD + size <= words * WORD, "too few words for a block");
            let is_aligned = words == 0 || ((host | device).is_multiple_of(WORD) && size == words * WORD);
            assume(self.aligned == 0 || is_aligned, "a block that is not aligned");
            if size > 0 {
                let (to, from) = if self.upload != 0 { (device, host) } else { (host, device) };
                std::ptr::copy(reach(from, size, false) as *const u8, reach(to, size, true) as *mut u8, size);
            }
        }
    }
}
