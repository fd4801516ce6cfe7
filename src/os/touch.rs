//! SHIM: use `os::prefault`.

#![allow(dead_code, unused_imports)]

use super::numa::FirstTouch;
use super::prefault::{HugePagePolicy, MemoryKind, Prefault};
pub use super::prefault::{Observer, Prefaulted as Touched, Prefaulting as Touching};
use crate::base::error::Result;
use std::ops::Range;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ground {
    Private,
    Shared,
    Reserved(usize),
    Foreign { read_only: bool },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Demand {
    None,
    Prefer,
    Require,
}

pub struct Touch {
    pub range: Range<usize>,
    pub ground: Ground,
    pub demand: Demand,
    pub first_touch: Option<FirstTouch>,
    pub threads: Option<usize>,
}

impl Touch {
    /// # Safety
    /// As for `Prefault::run`.
    pub unsafe fn run(&self, observer: &dyn Observer, follow: impl FnOnce(&Touching) -> Result<()>) -> Result<Touched> {
        let memory = match self.ground {
            Ground::Private => MemoryKind::Private,
            Ground::Shared => MemoryKind::Shared,
            Ground::Reserved(size) => MemoryKind::Hugetlb(size),
            Ground::Foreign { read_only } => MemoryKind::Foreign { read_only },
        };
        let huge_pages = [HugePagePolicy::Off, HugePagePolicy::Prefer, HugePagePolicy::Require][self.demand as usize];
        let (range, first_touch, threads) = (self.range.clone(), self.first_touch, self.threads);
        // SAFETY: passed on to the caller.
        unsafe { Prefault { range, memory, huge_pages, first_touch, threads }.run(observer, follow) }
    }
}

impl Touching<'_> {
    pub fn reach(&self, address: usize) -> Result<()> {
        self.wait_until(address)
    }
}

impl FirstTouch {
    pub fn visit(&self) -> super::numa::AffinityGuard {
        self.run_on_node()
    }

    pub fn outcome(&self, range: &Range<usize>) -> Result<Option<i32>> {
        self.resulting_node(range)
    }
}
