//! Every interleaving of the library's hand-made synchronisation. Its source files are compiled here against loom.

#![allow(dead_code)]

#[path = "../src/cache/biased_lock.rs"]
mod biased_lock;
#[path = "../src/block/state.rs"]
mod state;
#[path = "../src/pool/wait_queue.rs"]
mod wait_queue;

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
        pub use loom::sync::atomic::{AtomicBool, AtomicUsize};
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

use biased_lock::{BiasSet, BiasedLock};
use loom::sync::{Arc, Mutex};
use loom::thread::spawn;
use state::BlockState;
use wait_queue::WaitQueue;

const BASE: usize = 0x1000;

#[test]
fn a_cache_is_never_used_by_its_owner_and_a_revoker_at_once() {
    loom::model(|| {
        let (lock, mut set) = (std::sync::Arc::new(BiasedLock::new(0)), BiasSet::new());
        let owned = lock.clone();
        // SAFETY: there is one set, the adder is the one owner, and this thread claims to own nothing.
        unsafe {
            set.grant(&lock);
            let adder = spawn(move || (0..2).filter(|_| owned.with((), |count, ()| *count += 1).is_ok()).count());
            let (mut first, mut second) = (0, 0);
            set.revoke_all(None, |count| first = std::mem::take(count));
            set.grant(&lock);
            set.revoke_all(None, |count| second = std::mem::take(count));
            assert_eq!(first + second, adder.join().unwrap());
        }
    });
}

fn live_block() -> Arc<BlockState<Vec<u8>>> {
    let state = Arc::new(BlockState::default());
    state.hand_out(BASE);
    state
}

#[test]
fn one_release_wins_and_gets_every_use_that_was_accepted() {
    loom::model(|| {
        let state = live_block();
        let (recorder, rival) = (state.clone(), state.clone());
        let recorder = spawn(move || recorder.with_uses(BASE, |uses| uses.push(7)).is_some());
        let rival = spawn(move || rival.take_back_unused(BASE).then(Vec::new));
        let winners: Vec<_> = [state.take_back(BASE), rival.join().unwrap()].into_iter().flatten().collect();
        assert_eq!(winners, [if recorder.join().unwrap() { vec![7] } else { vec![] }]);
    });
}

#[test]
fn a_stale_pointer_never_releases_the_next_block_of_its_record() {
    loom::model(|| {
        let state = live_block();
        let stale = state.clone();
        let stale = spawn(move || stale.take_back(BASE).is_some());
        let won = state.take_back(BASE).is_some();
        if won {
            state.hand_out(2 * BASE);
        }
        assert_ne!(won, stale.join().unwrap());
        assert_eq!(state.live_at(), won.then_some(2 * BASE));
    });
}

#[test]
fn waiters_are_all_woken_and_served_in_order() {
    struct Pool {
        queue: WaitQueue<usize, usize>,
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
    // A release either serves the sleepers, or only notifies the first, as when they need memory to be moved first.
    for serves in [false, true] {
        loom::model(move || {
            let pool = Arc::new(Mutex::new(Pool { queue: WaitQueue::new(), free: 0, arrived: vec![], served: vec![] }));
            let waiters = [2, 1].map(|wanted| {
                let pool = pool.clone();
                spawn(move || {
                    let mut pool = pool.lock().unwrap();
                    let waiter = pool.queue.join();
                    pool.arrived.push(wanted);
                    while pool.queue.ahead_of(Some(&waiter)) > 0 || pool.take(wanted).is_none() {
                        pool.queue.before_sleep(&waiter, wanted);
                        pool = waiter.condvar().wait(pool).unwrap();
                        if let Some(grant) = pool.queue.after_sleep(&waiter) {
                            assert_eq!(grant, wanted);
                            break;
                        }
                    }
                    pool.queue.leave(&waiter);
                })
            });
            for released in [1, 2] {
                let mut pool = pool.lock().unwrap();
                pool.free += released;
                pool.queue.notify_first();
                while serves
                    && let Some(wanted) = pool.queue.first_request()
                    && let Some(grant) = pool.take(wanted)
                {
                    pool.queue.grant_first(grant);
                }
            }
            waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
            let pool = pool.lock().unwrap();
            assert_eq!(pool.served, pool.arrived);
        });
    }
}
