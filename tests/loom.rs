//! Every interleaving of the library's hand-made synchronisation. Its source files are compiled here against loom.

#![allow(dead_code)]

#[path = "../src/pool/biased.rs"]
mod biased;
#[path = "../src/pool/custody.rs"]
mod custody;
#[path = "../src/pool/line.rs"]
mod line;

mod base {
    pub(crate) use crate::sync;
}

mod sync {
    pub trait Unpoisoned<T> {
        fn unpoisoned(self) -> T;
    }

    impl<T> Unpoisoned<T> for std::sync::LockResult<T> {
        fn unpoisoned(self) -> T {
            self.unwrap_or_else(|_| panic!("poisoned"))
        }
    }

    pub mod checked {
        pub use loom::cell::UnsafeCell;
        pub use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
        pub use loom::sync::{Condvar, Mutex};
        pub use loom::thread::yield_now;
    }
}

mod os {
    /// The kernel's barrier makes the two halves order as two fences would.
    pub mod barrier {
        pub use self::light as heavy;

        pub fn light() {
            loom::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        }
    }
}

use biased::Warden;
use custody::Custody;
use line::Line;
use loom::sync::{Arc, Mutex};
use loom::thread::spawn;

const BASE: usize = 0x1000;

#[test]
fn a_cache_is_never_used_by_its_owner_and_its_warden_at_once() {
    loom::model(|| {
        let (mut owner, warden) = biased::new(0);
        let mut wardens = [warden];
        wardens[0].thaw();
        let adder = spawn(move || (0..2).filter_map(|_| owner.with(|count| *count += 1)).count());
        let take = |wardens: &mut [Warden<usize>; 1]| {
            Warden::freeze_all(wardens, None);
            wardens[0].with(std::mem::take).unwrap()
        };
        let first = take(&mut wardens);
        wardens[0].thaw();
        let second = take(&mut wardens);
        assert_eq!(first + second, adder.join().unwrap());
    });
}

fn block_that_is_out() -> Arc<Custody<Vec<u8>>> {
    let custody = Arc::new(Custody::default());
    custody.hand_out(BASE);
    custody
}

#[test]
fn one_release_wins_and_gets_every_use_that_was_accepted() {
    loom::model(|| {
        let custody = block_that_is_out();
        let (recorder, rival) = (custody.clone(), custody.clone());
        let recorder = spawn(move || recorder.with_uses(BASE, |uses| uses.push(7)).is_some());
        let rival = spawn(move || rival.take_back_unused(BASE).then(Vec::new));
        let winners: Vec<_> = [custody.take_back(BASE), rival.join().unwrap()].into_iter().flatten().collect();
        assert_eq!(winners, [if recorder.join().unwrap() { vec![7] } else { vec![] }]);
    });
}

#[test]
fn a_stale_pointer_never_releases_the_next_block_of_its_record() {
    loom::model(|| {
        let custody = block_that_is_out();
        let stale = custody.clone();
        let stale = spawn(move || stale.take_back(BASE).is_some());
        let won = custody.take_back(BASE).is_some();
        if won {
            custody.hand_out(2 * BASE);
        }
        assert_ne!(won, stale.join().unwrap());
        assert_eq!(custody.out_at(), won.then_some(2 * BASE));
    });
}

#[test]
fn waiters_are_all_woken_and_served_in_order() {
    struct Pool {
        line: Line<usize, usize>,
        free: usize,
        arrived: Vec<usize>,
        served: Vec<usize>,
    }
    impl Pool {
        fn take(&mut self, wanted: usize) -> Option<usize> {
            self.free = self.free.checked_sub(wanted)?;
            self.served.push(wanted);
            Some(wanted)
        }
    }
    // A release either serves the sleepers, or only rings, as when they need memory to be moved first.
    for serves in [false, true] {
        loom::model(move || {
            let pool = Arc::new(Mutex::new(Pool { line: Line::new(), free: 0, arrived: vec![], served: vec![] }));
            let waiters = [2, 1].map(|wanted| {
                let pool = pool.clone();
                spawn(move || {
                    let mut pool = pool.lock().unwrap();
                    let (place, mut got) = (pool.line.join(false), None);
                    pool.arrived.push(wanted);
                    while got
                        .or_else(|| (pool.line.ahead_of(Some(&place), false) == 0).then(|| pool.take(wanted))?)
                        .is_none()
                    {
                        pool.line.doze(&place, wanted);
                        pool.line.ring();
                        pool = place.bell.wait(pool).unwrap();
                        got = pool.line.wake(&place).inspect(|&gift| assert_eq!(gift, wanted));
                    }
                    pool.line.leave(&place);
                    pool.line.ring();
                })
            });
            for released in [1, 2] {
                let mut pool = pool.lock().unwrap();
                pool.free += released;
                pool.line.stir();
                while let Some(gift) = pool.line.first_wish(false).filter(|_| serves).and_then(|wish| pool.take(wish)) {
                    pool.line.serve_first(false, gift);
                }
                pool.line.ring();
            }
            waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
            let pool = pool.lock().unwrap();
            assert_eq!(pool.served, pool.arrived);
        });
    }
}
