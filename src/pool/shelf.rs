//! Idle blocks by size class, newest on top.

use super::block::Idle;
use crate::base::units::KIB;
use crate::heap::class;

/// A cached block serves a request that it exceeds by less than this.
const MOST_WASTE: usize = 256 * KIB;

#[inline(always)]
fn serves(idle: &Idle, size: usize) -> bool {
    idle.len.wrapping_sub(size) < MOST_WASTE
}

pub struct Shelf {
    classes: [Vec<Idle>; class::COUNT],
    bytes: usize,
    max_bytes: usize,
    max_per_class: usize,
}

impl Shelf {
    pub fn new(max_bytes: usize, max_per_class: usize) -> Self {
        Self { classes: [const { Vec::new() }; class::COUNT], bytes: 0, max_bytes, max_per_class }
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    /// The newest block of `size`'s class, if it fits.
    #[inline(always)]
    pub fn take(&mut self, size: usize) -> Option<Idle> {
        self.take_if(size, |idle| serves(idle, size))
    }

    /// The newest block of `size`'s class, if it does not fit.
    pub fn take_misfit(&mut self, size: usize) -> Option<Idle> {
        self.take_if(size, |idle| !serves(idle, size))
    }

    #[inline(always)]
    fn take_if(&mut self, size: usize, wanted: impl FnOnce(&mut Idle) -> bool) -> Option<Idle> {
        let idle = self.classes[class::of(size)].pop_if(wanted)?;
        self.bytes -= idle.len;
        Some(idle)
    }

    /// Gives whether there is room for a block of `len` bytes, and allocates its place if so.
    pub fn make_room(&mut self, len: usize) -> bool {
        let blocks = &mut self.classes[class::of(len)];
        let room = blocks.len() < self.max_per_class && self.bytes + len <= self.max_bytes;
        if room && blocks.len() == blocks.capacity() {
            blocks.reserve_exact((3 * blocks.len()).max(8).min(self.max_per_class - blocks.len()));
        }
        room
    }

    /// Adds a block without allocating, or gives it back.
    #[inline(always)]
    pub fn put_quickly(&mut self, idle: Idle) -> Result<(), Idle> {
        let (blocks, bytes) = (&mut self.classes[idle.class()], self.bytes + idle.len);
        if blocks.len() == blocks.capacity() || bytes > self.max_bytes {
            return Err(idle);
        }
        blocks.push(idle);
        self.bytes = bytes;
        Ok(())
    }

    /// Adds a block, or gives it back if there is no room.
    pub fn put(&mut self, idle: Idle) -> Result<(), Idle> {
        if self.make_room(idle.len) { self.put_quickly(idle) } else { Err(idle) }
    }

    /// Makes room for `len` bytes by passing on the older half of what is in the way.
    pub fn spill(&mut self, len: usize, mut pass_on: impl FnMut(Idle)) {
        let own = class::of(len);
        let crowded = if self.bytes + len > self.max_bytes { 0..class::COUNT } else { own..own + 1 };
        for blocks in self.classes[crowded].iter_mut().filter(|blocks| !blocks.is_empty()) {
            for idle in blocks.drain(..blocks.len().div_ceil(2)) {
                self.bytes -= idle.len;
                pass_on(idle);
            }
        }
    }

    /// Moves blocks that can serve `len` here, up to half of the room. Gives one that it took but could not place.
    pub fn refill(&mut self, len: usize, from: &mut Self) -> Option<Idle> {
        let (max_bytes, mut moved) = (self.max_bytes / 2, 0);
        let batch = std::iter::from_fn(|| {
            moved += len;
            (moved <= max_bytes).then(|| from.take(len))?
        });
        batch.take(self.max_per_class / 2).find_map(|idle| self.put(idle).err())
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Idle> {
        self.bytes = 0;
        self.classes.iter_mut().flat_map(|blocks| blocks.drain(..))
    }
}
