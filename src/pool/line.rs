//! The threads that wait at a pool's limit, first come first served, so that small requests cannot starve a large one.
//!
//! It lives under the pool's lock. Each waiter sleeps on a condition of its own, so a release wakes only who can act.

use crate::sync::checked::Condvar;
use std::collections::VecDeque;
use std::sync::Arc;

/// A waiter's place. Those for whom `apart` differs wait for different things, and do not hold each other up.
#[derive(Clone)]
pub struct Place {
    pub bell: Arc<Condvar>,
    apart: bool,
}

#[derive(Default)]
pub struct Line {
    places: VecDeque<Place>,
    stirred: bool,
}

impl Line {
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// How many waiters come before `place`, or before a newcomer.
    pub fn ahead_of(&self, place: Option<&Place>, apart: bool) -> usize {
        let before = self.places.iter().take_while(|other| place.is_none_or(|it| !Arc::ptr_eq(&it.bell, &other.bell)));
        before.filter(|other| other.apart == apart).count()
    }

    pub fn join(&mut self, apart: bool) -> Place {
        let place = Place { bell: Arc::new(Condvar::new()), apart };
        self.places.push_back(place.clone());
        place
    }

    pub fn leave(&mut self, place: &Place) {
        self.places.retain(|other| !Arc::ptr_eq(&other.bell, &place.bell));
        self.stir();
    }

    /// Notes that a waiter might now be served.
    #[inline]
    pub fn stir(&mut self) {
        self.stirred = true;
    }

    /// Wakes whoever is first, if there is news. It must come before the lock is let go.
    #[inline]
    pub fn ring(&mut self) {
        if std::mem::take(&mut self.stirred) && !self.places.is_empty() {
            for apart in [false, true] {
                if let Some(first) = self.places.iter().find(|place| place.apart == apart) {
                    first.bell.notify_one();
                }
            }
        }
    }
}
