//! Makes the kernel supply the pages of a range, on several threads and from its start, while the caller works behind
//! them. All the threads end before the call does.

use super::huge::{self, Pages};
use super::mapping::advise;
use super::numa::FirstTouch;
use super::{inspect, page_size, parallel};
use crate::base::error::{Error, Result, error};
use crate::base::sync::Unpoisoned;
use crate::base::units::round_down;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard};

/// Linux 6.1 and later.
const MADV_COLLAPSE: c_int = 25;

/// What kind of memory a range is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ground {
    Private,
    Shared,
    /// Reserved huge pages of this size.
    Reserved(usize),
    /// It may hold data and be in use, so it is not written to. What cannot be brought in is left to the driver.
    Foreign {
        read_only: bool,
    },
}

/// How much transparent huge pages matter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Demand {
    None,
    Prefer,
    Require,
}

pub struct Touch {
    /// Whole pages.
    pub range: Range<usize>,
    pub ground: Ground,
    pub demand: Demand,
    pub first_touch: Option<FirstTouch>,
    /// The most threads, the caller's among them.
    pub threads: Option<usize>,
}

/// Is told of each step, on the thread that takes it.
pub trait Observer: Sync {
    /// An error ends the touch before these bytes come in.
    fn before(&self, bytes: usize) -> Result<()>;
    fn after(&self, bytes: usize);
}

/// A touch under way.
pub struct Touching<'a> {
    touch: &'a Touch,
    observer: &'a dyn Observer,
    /// One huge page.
    step: usize,
    /// Whether the kernel is asked for a huge page that a fault did not bring. Shared memory rarely gets one otherwise,
    /// and pins seven times slower without.
    insist: bool,
    state: Mutex<State>,
    advanced: Condvar,
}

struct State {
    next: usize,
    /// The starts of the steps that threads are at.
    busy: Vec<usize>,
    /// The starts of the steps that got a huge page.
    huge: Vec<usize>,
    /// The address that the caller sleeps for.
    awaited: usize,
    failure: Option<Error>,
}

/// What a touch got.
pub struct Touched {
    step: usize,
    huge: Vec<usize>,
}

impl Touch {
    /// Runs `follow` while the pages come in, and waits for the rest unless it fails.
    ///
    /// # Safety
    /// The range is mapped as its ground says. Unless that is foreign, it is writable, holds nothing yet, and nobody
    /// else uses the part that has not been reached.
    pub unsafe fn run(&self, observer: &dyn Observer, follow: impl FnOnce(&Touching) -> Result<()>) -> Result<Touched> {
        let step = if let Ground::Reserved(size) = self.ground { size } else { huge::transparent_size() };
        let insist = match self.demand {
            Demand::Prefer => self.ground == Ground::Shared && huge::transparent_allowed(),
            demand => demand == Demand::Require,
        };
        let state = State { next: self.range.start, busy: vec![], huge: vec![], awaited: usize::MAX, failure: None };
        let touching =
            Touching { touch: self, observer, step, insist, state: Mutex::new(state), advanced: Condvar::new() };
        let most = self.threads.into_iter().chain(self.first_touch.map(|first| first.cpu_count())).min();
        let helpers = parallel::threads_for(self.range.len()).min(most.unwrap_or(usize::MAX)) - 1;
        // Starting a thread changes the address space, which would queue behind the others' faults. So they wait.
        let gate = touching.state.lock().unpoisoned();
        let lead = || {
            drop(gate);
            let outcome = follow(&touching).and_then(|()| touching.reach(self.range.end));
            touching.state.lock().unpoisoned().next = usize::MAX;
            outcome
        };
        parallel::with_helpers(helpers, || touching.work_until(usize::MAX), lead)?;
        let mut huge = touching.state.into_inner().unpoisoned().huge;
        huge.sort_unstable();
        Ok(Touched { step, huge })
    }
}

impl State {
    fn reached(&self) -> usize {
        self.busy.iter().copied().min().unwrap_or(self.next)
    }
}

impl Touching<'_> {
    /// Returns once every page below `address` is there, and helps meanwhile.
    pub fn reach(&self, address: usize) -> Result<()> {
        self.work_until(address);
        let mut state = self.state.lock().unpoisoned();
        state.awaited = address;
        let mut state =
            self.advanced.wait_while(state, |it| it.failure.is_none() && it.reached() < address).unpoisoned();
        state.awaited = usize::MAX;
        state.failure.clone().map_or(Ok(()), Err)
    }

    fn work_until(&self, address: usize) {
        let (end, mut visit) = (self.touch.range.end, None);
        let mut state: MutexGuard<State> = self.state.lock().unpoisoned();
        while state.failure.is_none() && state.next < end.min(address) {
            let step = state.next..end.min(round_down(state.next, self.step) + self.step);
            state.next = step.end;
            state.busy.push(step.start);
            drop(state);
            visit.get_or_insert_with(|| self.touch.first_touch.map(|first| first.visit()));
            let outcome = self.take(&step);
            state = self.state.lock().unpoisoned();
            state.busy.retain(|&start| start != step.start);
            match outcome {
                Ok(huge) => state.huge.extend(huge.then_some(step.start)),
                Err(error) => {
                    let offset = step.start - self.touch.range.start;
                    state.failure.get_or_insert(error.during(format_args!("at offset {offset}")));
                }
            }
            if state.failure.is_some() || state.reached() >= state.awaited {
                self.advanced.notify_all();
            }
        }
    }

    fn take(&self, step: &Range<usize>) -> Result<bool> {
        self.observer.before(step.len())?;
        let outcome = self.bring_in(step);
        self.observer.after(step.len());
        outcome
    }

    /// Gives whether the step got a huge page.
    fn bring_in(&self, step: &Range<usize>) -> Result<bool> {
        let (Touch { ground, demand, .. }, page) = (self.touch, page_size());
        match *ground {
            Ground::Foreign { read_only } => {
                advise(step, if read_only { libc::MADV_POPULATE_READ } else { libc::MADV_POPULATE_WRITE });
                return Ok(false);
            }
            Ground::Reserved(size) => {
                let remedy = "the NUMA node or the hugetlb cgroup has no reserved huge page left";
                return self.supply(step, size).map(|()| true).map_err(|error| error.advise(remedy));
            }
            _ if *demand == Demand::None || step.len() < self.step => return self.supply(step, page).map(|()| false),
            _ => {}
        }
        // If a write to the first page brings the last one in, they are one.
        let last_is_there = || inspect::absent_bytes(&(step.end - 1..step.end)) == Some(0);
        let was_there = last_is_there();
        self.supply(&(step.start..step.start + page), page)?;
        let collapsed = || (0..3).any(|_| advise(step, MADV_COLLAPSE));
        if (!was_there && last_is_there()) || (self.insist && collapsed()) {
            return Ok(true);
        }
        if *demand == Demand::Require {
            return Err(error!(
                OutOfMemory,
                "the system gave no transparent huge page; they are turned off or memory is fragmented, and \
                 PINNED_HUGE_PAGES_PREFER would carry on"
            ));
        }
        self.supply(step, page).map(|()| false)
    }

    /// A plain write scales best with threads. But where a file has no page to give it raises SIGBUS, so there the
    /// kernel does the writing, and tells.
    fn supply(&self, pages: &Range<usize>, page: usize) -> Result<()> {
        let private = self.touch.ground == Ground::Private;
        if !private && advise(pages, libc::MADV_POPULATE_WRITE) {
            return Ok(());
        }
        for address in pages.clone().step_by(page) {
            // SAFETY: the address is in the range, which holds nothing. `getcpu` writes one `u32` there.
            unsafe {
                if !private && libc::syscall(libc::SYS_getcpu, address, 0usize, 0usize) != 0 {
                    return Err(error!(OutOfMemory, "the system gave no page"));
                }
                (address as *mut u32).write_volatile(0);
            }
        }
        Ok(())
    }
}

impl Touched {
    pub fn pages(&self, part: &Range<usize>) -> Pages {
        let inside = &self.huge[self.huge.partition_point(|&start| start + self.step <= part.start)..];
        let shared = |&start: &usize| part.end.min(start + self.step) - part.start.max(start);
        Pages::new(part, self.step, inside.iter().take_while(|&&start| start < part.end).map(shared).sum())
    }
}
