//! Memsets, of GPU memory and of pinned host memory.

use crate::codes::*;
use crate::streams::{submit, synchronize};
use crate::work::Work;
use crate::world::{Handle, Locked, Result, require};
use std::sync::Arc;

/// Queues `row` for each of `height` rows that start `pitch` bytes apart.
///
/// All of them have to lie in one allocation, registration or mapped piece. A copy may run on into the next mapped
/// piece, but a memset may not.
fn fill(mut world: Locked, to: usize, row: Arc<[u8]>, pitch: usize, height: usize, stream: Handle) -> Result<Locked> {
    world.current()?;
    let (start, memory) = world.memory_at(to).ok_or(INVALID_VALUE)?;
    require(height <= 1 || row.len() <= pitch, INVALID_VALUE)?;
    require(to + pitch * height.saturating_sub(1) + row.len() <= start + memory.len, INVALID_VALUE)?;
    for index in 0..height {
        world = submit(world, stream, Work::Staged { to: to + index * pitch, bytes: row.clone() })?;
    }
    Ok(world)
}

driver_calls! {
    fn cuMemsetD8_v2(world, to: usize, value: u8, len: usize) {
        synchronize(fill(world, to, vec![value; len].into(), 0, 1, 0)?, 0)
    }

    fn cuMemsetD8Async(world, to: usize, value: u8, len: usize, stream: Handle) {
        fill(world, to, vec![value; len].into(), 0, 1, stream).map(drop)
    }

    fn cuMemsetD32Async(world, to: usize, value: u32, count: usize, stream: Handle) {
        require(to.is_multiple_of(4), INVALID_VALUE)?;
        fill(world, to, value.to_ne_bytes().repeat(count).into(), 0, 1, stream).map(drop)
    }

    fn cuMemsetD2D8Async(world, to: usize, pitch: usize, value: u8, width: usize, height: usize, stream: Handle) {
        fill(world, to, vec![value; width].into(), pitch, height, stream).map(drop)
    }
}
