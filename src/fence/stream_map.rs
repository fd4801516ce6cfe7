//! A map from streams to values that forgets the streams which are no longer used.
//!
//! The driver does not report that a stream was destroyed, and any fixed capacity would thrash in a program that cycles
//! through one stream more. So only *new* streams cause eviction. The driver numbers streams and contexts as it creates
//! them, which tells a new stream from an evicted one that has come back. The map therefore grows to hold all the
//! streams that a thread uses in turn, and stays small if the thread keeps creating streams and dropping them.

use crate::base::error::Result;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

/// The fewest new streams between two evictions.
const EVICTION_INTERVAL: usize = 32;

/// The ids of a stream and of its context, from `Stream::identity`.
type Identity = (u64, u64);

pub struct StreamMap<V> {
    slots: BTreeMap<Identity, Slot<V>>,
    /// The highest of each id that was ever evicted. A stream that exceeds either one is new.
    highest_evicted: Identity,
    new_streams_until_eviction: usize,
}

struct Slot<V> {
    value: V,
    used_since_eviction: bool,
}

impl<V> StreamMap<V> {
    pub const fn new() -> Self {
        Self { slots: BTreeMap::new(), highest_evicted: (0, 0), new_streams_until_eviction: EVICTION_INTERVAL }
    }

    #[inline(always)]
    pub fn get_or_insert(&mut self, identity: Identity, create: impl FnOnce() -> Result<V>) -> Result<&mut V> {
        if self.new_streams_until_eviction == 0 {
            self.evict_unused();
        }
        let slot = match self.slots.entry(identity) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                if identity.0 > self.highest_evicted.0 || identity.1 > self.highest_evicted.1 {
                    self.new_streams_until_eviction -= 1;
                }
                entry.insert(Slot { value: create()?, used_since_eviction: true })
            }
        };
        slot.used_since_eviction = true;
        Ok(&mut slot.value)
    }

    #[cold]
    fn evict_unused(&mut self) {
        self.slots.retain(|&(stream_id, context_id), slot| {
            if !slot.used_since_eviction {
                self.highest_evicted = (self.highest_evicted.0.max(stream_id), self.highest_evicted.1.max(context_id));
            }
            std::mem::take(&mut slot.used_since_eviction)
        });
        // A larger map is scanned less often, so each new stream pays a constant share.
        self.new_streams_until_eviction = EVICTION_INTERVAL.max(self.slots.len() / 2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Uses each stream once, and returns how many were not in the map.
    fn misses(map: &mut StreamMap<()>, ids: impl IntoIterator<Item = u64>) -> usize {
        let mut misses = 0;
        for id in ids {
            let create = || {
                misses += 1;
                Ok(())
            };
            map.get_or_insert((id, 0), create).unwrap();
        }
        misses
    }

    #[test]
    fn any_number_of_streams_in_turn_stops_missing_after_two_rounds() {
        for count in (1..200).chain([256, 1000, 5000]) {
            let mut map = StreamMap::new();
            misses(&mut map, (1..=count).chain(1..=count));
            assert_eq!(misses(&mut map, (1..=count).chain(1..=count)), 0, "{count} streams");
        }
    }

    #[test]
    fn the_default_streams_of_short_lived_contexts_are_forgotten() {
        let mut map = StreamMap::new();
        for context_id in 1..1000 {
            map.get_or_insert((1, context_id), || Ok(())).unwrap();
            assert!(map.slots.len() <= 2 * EVICTION_INTERVAL);
        }
    }

    #[test]
    fn short_lived_streams_are_forgotten_and_long_lived_ones_are_kept() {
        let mut map = StreamMap::new();
        misses(&mut map, (1..=100).chain(1..=100));
        for first in (1000..20_000).step_by(10) {
            assert_eq!(misses(&mut map, (first..first + 10).rev().chain(1..=100)), 10);
            assert!(map.slots.len() <= 300);
        }
        misses(&mut map, 20_000..21_000);
        assert!(map.slots.len() <= 2 * EVICTION_INTERVAL);
    }
}
