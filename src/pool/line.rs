//! The threads that wait at a pool's limit, first come first served, so that small requests cannot starve a large one.
//!
//! It lives under the pool's lock. Each waiter sleeps on a condition of its own, so a release wakes only who can act.
//! Whoever holds the lock may serve the sleepers: if each had to wake to serve itself, the line would move one wake-up
//! at a time, and under load never empty.

use crate::base::sync::checked::Condvar;
use std::collections::VecDeque;
use std::sync::Arc;

/// A waiter's place. Those for whom `apart` differs wait for different things, and do not hold each other up.
#[derive(Clone)]
pub struct Place {
    pub bell: Arc<Condvar>,
    apart: bool,
}

impl Place {
    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.bell, &other.bell)
    }
}

struct Waiter<Wish> {
    place: Place,
    /// There while the waiter sleeps. Awake, it may be serving itself with the lock released.
    wish: Option<Wish>,
}

pub struct Line<Wish, Gift> {
    waiters: VecDeque<Waiter<Wish>>,
    served: Vec<(Place, Gift)>,
    stirred: bool,
}

impl<Wish: Copy, Gift> Line<Wish, Gift> {
    pub fn new() -> Self {
        Self { waiters: VecDeque::new(), served: Vec::new(), stirred: false }
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// How many waiters come before `place`, or before a newcomer.
    pub fn ahead_of(&self, place: Option<&Place>, apart: bool) -> usize {
        let before = self.waiters.iter().take_while(|other| place.is_none_or(|place| !place.is(&other.place)));
        before.filter(|other| other.place.apart == apart).count()
    }

    pub fn join(&mut self, apart: bool) -> Place {
        let place = Place { bell: Arc::new(Condvar::new()), apart };
        self.waiters.push_back(Waiter { place: place.clone(), wish: None });
        place
    }

    pub fn leave(&mut self, place: &Place) {
        self.waiters.retain(|other| !other.place.is(place));
        self.stir();
    }

    /// Lets others serve a waiter that is about to sleep.
    pub fn doze(&mut self, place: &Place, wish: Wish) {
        self.set_wish(place, Some(wish));
    }

    /// Ends [`Self::doze`], and gives what the waiter was served meanwhile.
    pub fn wake(&mut self, place: &Place) -> Option<Gift> {
        self.set_wish(place, None);
        self.served.iter().position(|(other, _)| other.is(place)).map(|index| self.served.swap_remove(index).1)
    }

    fn set_wish(&mut self, place: &Place, wish: Option<Wish>) {
        if let Some(waiter) = self.waiters.iter_mut().find(|other| other.place.is(place)) {
            waiter.wish = wish;
        }
    }

    /// What the first waiter wants, if it is asleep.
    pub fn first_wish(&self, apart: bool) -> Option<Wish> {
        self.waiters.iter().find(|waiter| waiter.place.apart == apart)?.wish
    }

    /// Grants [`Self::first_wish`].
    pub fn serve_first(&mut self, apart: bool, gift: Gift) {
        let first = self.waiters.iter().position(|waiter| waiter.place.apart == apart);
        let place = first.and_then(|index| self.waiters.remove(index)).expect("someone wished for it").place;
        place.bell.notify_one();
        self.served.push((place, gift));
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
        if std::mem::take(&mut self.stirred) && !self.is_empty() {
            for apart in [false, true] {
                let first = self.waiters.iter().find(|waiter| waiter.place.apart == apart);
                if let Some(sleeper) = first.filter(|waiter| waiter.wish.is_some()) {
                    sleeper.place.bell.notify_one();
                }
            }
        }
    }
}
