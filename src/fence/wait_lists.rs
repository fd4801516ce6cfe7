//! A set of wait lists that are visited in turn.

use super::fence::Fence;
use super::wait_list::{Entry, Reclaimable, WaitList};
use std::collections::btree_map::Entry::Occupied;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

/// The storage of an emptied list is kept if it has room for at most this many entries.
const MAX_SPARE_CAPACITY: usize = 256;

pub struct WaitLists<T> {
    /// No list is empty, and no id is `u64::MAX`.
    by_id: BTreeMap<u64, WaitList<T>>,
    /// The ids that the current round has yet to visit. Its end is fixed when it starts, so that a steady supply of new
    /// lists cannot keep the old ones from their next turn.
    round: Range<u64>,
    /// The storage of an emptied list, kept so that a steady flow on one stream allocates nothing.
    spare: VecDeque<Entry<T>>,
}

impl<T> Default for WaitLists<T> {
    fn default() -> Self {
        Self { by_id: BTreeMap::new(), round: 0..0, spare: VecDeque::new() }
    }
}

impl<T: Reclaimable> WaitLists<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &WaitList<T>> {
        self.by_id.values()
    }

    /// Adds `entry` to the list `id`. `fence` is called only if that list has to be created.
    #[inline(always)]
    pub fn push(&mut self, id: u64, entry: Entry<T>, fence: impl FnOnce() -> Fence) {
        let list = match self.by_id.get_mut(&id) {
            Some(list) => list,
            None => self.create(id, fence()),
        };
        list.push(entry);
    }

    #[inline(never)]
    fn create(&mut self, id: u64, fence: Fence) -> &mut WaitList<T> {
        self.by_id.entry(id).or_insert(WaitList::new(fence, std::mem::take(&mut self.spare)))
    }

    /// Moves all lists here from `other`.
    pub fn append(&mut self, other: &mut Self) {
        while let Some((id, list)) = other.by_id.pop_first() {
            match self.by_id.get_mut(&id) {
                Some(existing) => existing.merge(list),
                None => _ = self.by_id.insert(id, list),
            }
        }
    }

    /// Passes up to `limit` lists to `visit`, starting where the last call stopped. It passes all, if that many fit.
    pub fn take_turns(&mut self, limit: usize, mut visit: impl FnMut(u64, &WaitList<T>)) {
        if limit >= self.len() {
            for (&id, list) in &self.by_id {
                visit(id, list);
            }
            return;
        }
        if self.by_id.range(self.round.clone()).next().is_none() {
            self.round = 0..self.by_id.last_key_value().map_or(0, |(&id, _)| id + 1);
        }
        for (&id, list) in self.by_id.range(self.round.clone()).take(limit) {
            visit(id, list);
            self.round.start = id + 1;
        }
    }

    /// Removes the entries whose wait has ended from the list `id`, if it exists, and passes each to `ended`.
    pub fn sweep(&mut self, id: u64, ended: impl FnMut(Entry<T>)) {
        if let Occupied(mut list) = self.by_id.entry(id)
            && !Self::sweep_list(list.get_mut(), &mut self.spare, ended)
        {
            list.remove();
        }
    }

    /// Sweeps up to `limit` lists, in turn.
    pub fn sweep_in_turn(&mut self, limit: usize, mut ended: impl FnMut(Entry<T>)) {
        if limit >= self.len() {
            self.by_id.retain(|_, list| Self::sweep_list(list, &mut self.spare, &mut ended));
            return;
        }
        let mut ids = Vec::new();
        self.take_turns(limit, |id, _| ids.push(id));
        for id in ids {
            self.sweep(id, &mut ended);
        }
    }

    /// Returns whether the list still has entries. If not, its storage may become `spare`.
    fn sweep_list(list: &mut WaitList<T>, spare: &mut VecDeque<Entry<T>>, ended: impl FnMut(Entry<T>)) -> bool {
        list.sweep(ended);
        if list.len() > 0 {
            return true;
        }
        let storage = list.take_storage();
        if storage.capacity() <= MAX_SPARE_CAPACITY {
            *spare = storage;
        }
        false
    }
}
