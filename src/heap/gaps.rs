//! Chooses where a span grows: into the gap that needs the least new memory.

use super::{Extent, Heap, Node, State, align_up};

/// What a growth has to achieve.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    /// A block of this length must fit afterwards. Free extents beside the gap count toward it.
    pub len: usize,
    pub alignment: usize,
    /// No less than this is added.
    pub at_least: usize,
}

/// A way to meet a [`Need`].
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    gap: u32,
    start: usize,
    /// The bytes to add.
    pub len: usize,
    /// Whether the block reaches into the free extent after the gap.
    bridges: bool,
}

/// The extents of a [`Plan`], taken so that nobody else uses them while memory is put behind the gap.
pub struct Claim {
    pub gap: Extent,
    neighbours: [Option<Extent>; 2],
}

impl Heap {
    /// The cheapest way to meet `need` with a multiple of `granule`, the lowest one among equals.
    pub fn plan(&self, need: Need, granule: usize) -> Option<Plan> {
        let plans = self.gaps.iter().filter_map(|&gap| self.plan_in(gap, need, granule));
        plans.min_by_key(|plan| (plan.len, plan.start))
    }

    fn plan_in(&self, gap: u32, need: Need, granule: usize) -> Option<Plan> {
        let Node { start, len, left, right, .. } = *self.node(gap);
        let free_len = |id| if self.is(id, State::Free) { self.node(id).len } else { 0 };
        let (block, gap_end) = (align_up(start - free_len(left), need.alignment), start + len);
        // What a large alignment skips stays a gap.
        let start = start + block.saturating_sub(start) / granule * granule;
        let (len, end) = (gap_end.checked_sub(start).filter(|&len| len > 0)?, block + need.len);
        let added = end.saturating_sub(start).max(need.at_least).max(1).next_multiple_of(granule);
        if added <= len {
            return Some(Plan { gap, start, len: added, bridges: false });
        }
        (need.at_least <= len && end <= gap_end + free_len(right)).then_some(Plan { gap, start, len, bridges: true })
    }

    pub fn claim(&mut self, plan: Plan) -> Claim {
        let Node { start, left, right, .. } = *self.node(plan.gap);
        let neighbours = [(left, plan.start == start), (right, plan.bridges)].map(|(id, needed)| {
            (needed && self.is(id, State::Free)).then(|| {
                self.unlist(id);
                Extent(id)
            })
        });
        Claim { gap: self.take_part(Extent(plan.gap), plan.start..plan.start + plan.len), neighbours }
    }

    /// Ends a claim. Its gap becomes free if it was `filled`, and a gap again if not.
    pub fn settle(&mut self, claim: Claim, filled: bool) {
        self.merge_as(claim.gap, if filled { State::Free } else { State::Gap });
        for neighbour in claim.neighbours.into_iter().flatten() {
            self.free(neighbour);
        }
    }
}
