//! The checking mode's marks: guard bytes after a live block, and poison in a freed one.

use super::handle::Block;
use crate::base::log;
use crate::base::units::KIB;
use crate::os::inspect;
use crate::region::address_map;
use std::fmt::Display;
use std::ops::Range;

const GUARD: u8 = 0xAB;
const POISON: u8 = 0xDD;
const LONGEST_GUARD: usize = 4 * KIB;

/// A block that neither the caller nor the GPU uses, and whose memory is known to exist. A device reset takes
/// host-alloc memory away.
pub struct Accessible<'a>(&'a mut Block);

impl<'a> Accessible<'a> {
    /// Asks the driver whether a reset has taken the memory.
    pub fn new(block: &'a mut Block) -> Option<Self> {
        for mut region in address_map::regions_in(&block.range()) {
            region.refresh();
            if region.lost {
                return None;
            }
        }
        Some(Self(block))
    }

    /// Asks the kernel instead. At exit the driver may have been shut down, and its memory with it.
    pub fn at_exit(block: &'a mut Block) -> Option<Self> {
        inspect::is_readable(&block.range()).then_some(Self(block))
    }

    /// Writes the guard for a caller that asks for `size` bytes.
    pub fn set_guard(&mut self, size: usize) {
        let guard = self.guard(size);
        self.bytes()[guard].fill(GUARD);
    }

    /// Reports a write to the guard by the block's last user.
    pub fn check_guard(&mut self, owner: &dyn Display) {
        let guard = self.guard(self.0.requested());
        self.report_first_not(GUARD, guard, "overrun", owner);
    }

    pub fn poison(&mut self) {
        self.bytes().fill(POISON);
    }

    /// Reports a write since [`Self::poison`].
    pub fn check_poison(&mut self, owner: &dyn Display) {
        self.report_first_not(POISON, 0..self.0.len(), "write after free", owner);
    }

    fn guard(&self, size: usize) -> Range<usize> {
        let usable = self.0.usable(size);
        usable..self.0.len().min(usable + LONGEST_GUARD)
    }

    fn report_first_not(&mut self, mark: u8, part: Range<usize>, fault: &str, owner: &dyn Display) {
        if let Some(offset) = self.bytes()[part.clone()].iter().position(|&byte| byte != mark) {
            let (at, size, base) = (part.start + offset, self.0.requested(), self.0.base());
            log::report(format_args!("{fault} at byte {at} of the {size}-byte block at {base:#x} of {owner}"));
        }
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the memory exists, and the borrowed `Block` is the sole right to it.
        unsafe { std::slice::from_raw_parts_mut(self.0.base() as *mut u8, self.0.len()) }
    }
}
