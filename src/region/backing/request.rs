//! What every backing is given: the spec, the progress callback, and the NUMA placement.

use crate::base::error::Result;
use crate::driver::Driver;
use crate::os::numa::{FirstTouch, NodePolicy};
use crate::os::prefault::{HugePagePolicy, MemoryKind, Prefault};
use crate::region::budget;
use crate::region::progress::Progress;
use crate::region::spec::{HugePages, MemorySpec};
use std::ops::Range;
use std::sync::OnceLock;

pub struct Request<'a> {
    pub spec: &'a MemorySpec,
    pub driver: Option<&'static Driver>,
    pub progress: &'a Progress,
    /// The source's policy. Its first allocation chooses it, so that all of its memory is on one node.
    pub node_policy: &'a OnceLock<Option<NodePolicy>>,
}

impl Request<'_> {
    /// Returns the node on which to allocate, or `None` if any will do.
    pub(super) fn node_policy(&self) -> Result<Option<NodePolicy>> {
        if let Some(policy) = self.node_policy.get() {
            return Ok(*policy);
        }
        let policy = self.spec.node_policy(self.driver)?;
        Ok(*self.node_policy.get_or_init(|| policy))
    }

    /// Binds a new mapping to the node, and returns the plan for faulting its pages in. Where the kernel refuses to
    /// bind, the plan places them by first touch.
    pub(super) fn prefault(&self, range: &Range<usize>, memory: MemoryKind) -> Result<Prefault> {
        let mut first_touch = None;
        if let Some(policy) = self.node_policy()? {
            // A node's free memory does not include its reserved huge pages.
            let from_free_memory = if matches!(memory, MemoryKind::Hugetlb(_)) { 0 } else { range.len() };
            budget::check_node(policy, from_free_memory)?;
            first_touch = policy.bind(range)?;
        }
        let huge_pages = match self.spec.huge_pages {
            HugePages::Off => HugePagePolicy::Off,
            HugePages::Prefer => HugePagePolicy::Prefer,
            HugePages::Require | HugePages::RequireTransparent | HugePages::RequireReserved => HugePagePolicy::Require,
        };
        Ok(Prefault { range: range.clone(), memory, huge_pages, first_touch, threads: self.progress.threads() })
    }
}

/// Returns the node that the pages of `range` are on, if they were placed by first touch.
pub(super) fn resulting_node(first_touch: Option<FirstTouch>, range: &Range<usize>) -> Result<Option<i32>> {
    match first_touch {
        Some(first_touch) => first_touch.resulting_node(range),
        None => Ok(None),
    }
}
