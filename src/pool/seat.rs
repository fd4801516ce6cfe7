//! Finds this thread's front cache for a pool, and hands the caches back when the thread ends.

use super::Pool;
use super::biased::Owner;
use super::front::Front;
use crate::base::sync::Unpoisoned;
use crate::os::{fork, thread::ExitHook};
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, Weak};

/// A pool's place in every thread's row of seats. A later pool reuses the seat, but not the id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket {
    seat: u32,
    id: u64,
}

struct Seat {
    id: u64,
    front: Owner<Front>,
    pool: Weak<Pool>,
}

struct Tickets {
    issued: u64,
    seats: u32,
    returned: Vec<u32>,
}

static TICKETS: Mutex<Tickets> = Mutex::new(Tickets { issued: 0, seats: 0, returned: Vec::new() });

static AT_EXIT: ExitHook = ExitHook::new(leave_all);

thread_local! {
    // With no destructor this needs no check on access, and still works in other destructors of an ending thread.
    static SEATS: ManuallyDrop<RefCell<Vec<Option<Seat>>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

impl Ticket {
    pub fn issue() -> Self {
        let tickets = &mut *TICKETS.lock().unpoisoned();
        tickets.issued += 1;
        let seat = tickets.returned.pop().unwrap_or(tickets.seats);
        tickets.seats = tickets.seats.max(seat + 1);
        Self { seat, id: tickets.issued }
    }

    pub fn give_back(self) {
        TICKETS.lock().unpoisoned().returned.push(self.seat);
    }

    /// Runs `work` with this thread's end of its cache, if it has one.
    #[inline(always)]
    pub fn with_owner<R>(self, work: impl FnOnce(Option<&mut Owner<Front>>) -> R) -> R {
        // SAFETY: it is this thread's, and has no destructor. `with` itself would not be inlined around `work`.
        let mut seats = unsafe { &*SEATS.with(std::ptr::from_ref) }.try_borrow_mut().ok();
        let seat = seats.as_mut().and_then(|seats| seats.get_mut(self.seat as usize)?.as_mut());
        work(seat.filter(|seat| seat.id == self.id).map(|seat| &mut seat.front))
    }

    /// Runs `work` on this thread's cache, unless it has none or it is frozen.
    #[inline(always)]
    pub fn with_front<R>(self, work: impl FnOnce(&mut Front) -> R) -> Option<R> {
        self.with_owner(
            #[inline(always)]
            |owner| owner?.with(work),
        )
    }

    /// Gives this thread a cache, unless its end could not be noticed.
    pub fn sit(self, pool: Weak<Pool>, front: impl FnOnce() -> Owner<Front>) {
        if AT_EXIT.arm() {
            SEATS.with(|seats| {
                let mut seats = seats.borrow_mut();
                let len = seats.len().max(self.seat as usize + 1);
                seats.resize_with(len, || None);
                seats[self.seat as usize] = Some(Seat { id: self.id, front: front(), pool });
            });
        }
    }
}

extern "C" fn leave_all(_: *mut std::ffi::c_void) {
    let seats = SEATS.with(|seats| seats.take());
    if fork::is_child() {
        return std::mem::forget(seats);
    }
    for mut seat in seats.into_iter().flatten() {
        if let Some(pool) = seat.pool.upgrade() {
            pool.lock().dismiss(&mut seat.front);
        }
    }
}
