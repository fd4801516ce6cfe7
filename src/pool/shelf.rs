//! Idle blocks by size class, newest on top.

use super::block::Idle;
use crate::heap::class;

pub struct Shelf {
    classes: [Vec<Idle>; class::COUNT],
    bytes: usize,
    max_bytes: usize,
    max_per_class: usize,
}

/// Only a fixed-slot pool caches longer blocks, and all of its are equal.
#[inline]
fn class_of(len: usize) -> usize {
    class::of(len.min(class::LARGEST))
}

impl Shelf {
    pub fn new(max_bytes: usize, max_per_class: usize) -> Self {
        Self { classes: [const { Vec::new() }; class::COUNT], bytes: 0, max_bytes, max_per_class }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The newest block of `len`'s class, if it is long enough.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<Idle> {
        self.take_if(len, |idle| idle.len >= len)
    }

    /// The newest block of `len`'s class, if it is too short.
    pub fn take_misfit(&mut self, len: usize) -> Option<Idle> {
        self.take_if(len, |idle| idle.len < len)
    }

    #[inline]
    fn take_if(&mut self, len: usize, wanted: impl FnOnce(&mut Idle) -> bool) -> Option<Idle> {
        let idle = self.classes[class_of(len)].pop_if(wanted)?;
        self.bytes -= idle.len;
        Some(idle)
    }

    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.classes[class_of(len)].len() < self.max_per_class && self.bytes + len <= self.max_bytes
    }

    /// Adds a block, or gives it back if there is no room.
    #[inline]
    pub fn put(&mut self, idle: Idle) -> Result<(), Idle> {
        if !self.has_room(idle.len) {
            return Err(idle);
        }
        self.bytes += idle.len;
        self.classes[class_of(idle.len)].push(idle);
        Ok(())
    }

    /// Makes room for `len` bytes by passing on the older half of what is in the way.
    pub fn spill(&mut self, len: usize, mut pass_on: impl FnMut(Idle)) {
        let crowded =
            if self.bytes + len > self.max_bytes { 0..class::COUNT } else { class_of(len)..class_of(len) + 1 };
        for blocks in &mut self.classes[crowded] {
            for idle in blocks.drain(..blocks.len().div_ceil(2)) {
                self.bytes -= idle.len;
                pass_on(idle);
            }
        }
    }

    /// Moves blocks that can serve `len` here, up to half of the room. Gives those that it took but could not place.
    pub fn refill(&mut self, len: usize, from: &mut Self) -> Option<Idle> {
        let batch = (self.max_bytes / 2 / len).min(self.max_per_class / 2);
        std::iter::from_fn(|| from.take(len)).take(batch).find_map(|idle| self.put(idle).err())
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Idle> {
        self.bytes = 0;
        self.classes.iter_mut().flat_map(|blocks| blocks.drain(..))
    }
}
