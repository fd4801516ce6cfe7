//! Faults in the pages of a range, in address order and on several threads, while the caller works on the part that is
//! resident already. All the threads end before the call returns.

use super::huge::{self, Pages};
use super::numa::FirstTouch;
use super::page::{advise, page_size};
use super::{inspect, parallel};
use crate::base::error::{Error, Result, ensure};
use crate::base::sync::Unpoisoned;
use crate::base::units::round_down;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Condvar, Mutex};

/// Linux 6.1 and later.
const MADV_COLLAPSE: c_int = 25;
/// `MADV_COLLAPSE` can fail for a passing reason, such as a page that is briefly locked.
const COLLAPSE_ATTEMPTS: usize = 3;

/// What a range is mapped as, which decides how its pages can be faulted in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MemoryKind {
    /// New private anonymous memory.
    Private,
    /// New shared memory.
    Shared,
    /// New reserved huge pages of this size.
    Hugetlb(usize),
    /// The caller's memory. It may hold data and be in use, so it is not written to. Pages that cannot be faulted in
    /// are left to the driver.
    Foreign { read_only: bool },
}

/// Whether a range should be on transparent huge pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HugePagePolicy {
    Off,
    Prefer,
    Require,
}

/// A request to fault in a range. The work is cut into steps of one huge page.
pub struct Prefault {
    /// Whole pages.
    pub range: Range<usize>,
    pub memory: MemoryKind,
    pub huge_pages: HugePagePolicy,
    /// If set, the threads run on this NUMA node's CPUs.
    pub first_touch: Option<FirstTouch>,
    /// The most threads to use, including the caller's.
    pub threads: Option<usize>,
}

/// Is called around each step, on the thread that takes it.
pub trait Observer: Sync {
    /// An error ends the prefault before these bytes are faulted in.
    fn before(&self, bytes: usize) -> Result<()>;
    fn after(&self, bytes: usize);
}

impl Prefault {
    /// Runs `follow` on this thread while the pages are faulted in. If it succeeds, waits for the remaining pages.
    ///
    /// # Safety
    /// The range is mapped as `memory` says. Unless that is `Foreign`, the range is writable and holds no data yet, and
    /// nobody uses the part that [`Prefaulting::wait_until`] has not covered.
    pub unsafe fn run(
        &self,
        observer: &dyn Observer,
        follow: impl FnOnce(&Prefaulting) -> Result<()>,
    ) -> Result<Prefaulted> {
        let threads = self.thread_count();
        let job = Prefaulting::new(self, observer, threads);
        // Starting a thread maps its stack, which would wait behind the other threads' page faults. Holding the lock
        // keeps them from faulting until all have started.
        let start_gate = job.state.lock().unpoisoned();
        let lead = || {
            drop(start_gate);
            let outcome = follow(&job).and_then(|()| job.wait_until(self.range.end));
            // After a failure, this stops the helpers.
            job.state.lock().unpoisoned().next = usize::MAX;
            outcome
        };
        parallel::with_helpers(threads - 1, || job.work_until(usize::MAX), lead)?;
        Ok(job.state.into_inner().unpoisoned().result)
    }

    fn thread_count(&self) -> usize {
        let node_cpus = self.first_touch.map_or(usize::MAX, |first_touch| first_touch.cpu_count());
        parallel::threads_for(self.range.len()).min(node_cpus).min(self.threads.unwrap_or(usize::MAX))
    }
}

/// A prefault in progress.
pub struct Prefaulting<'a> {
    request: &'a Prefault,
    observer: &'a dyn Observer,
    /// The length of a step: one huge page.
    step: usize,
    /// Whether to use `MADV_COLLAPSE` where a fault did not yield a huge page. Shared memory rarely gets one otherwise,
    /// and pins seven times slower without.
    collapse: bool,
    state: Mutex<State>,
    advanced: Condvar,
}

struct State {
    /// The start of the first step that no thread has taken.
    next: usize,
    /// The starts of the steps that threads are working on.
    in_progress: Vec<usize>,
    result: Prefaulted,
    /// The address that the caller is waiting for, or `usize::MAX`.
    awaited: usize,
    failure: Option<Error>,
}

impl State {
    /// Returns the address below which every step is done.
    fn done_until(&self) -> usize {
        self.in_progress.iter().copied().min().unwrap_or(self.next)
    }
}

impl<'a> Prefaulting<'a> {
    fn new(request: &'a Prefault, observer: &'a dyn Observer, threads: usize) -> Self {
        let step = if let MemoryKind::Hugetlb(size) = request.memory { size } else { huge::transparent_size() };
        let collapse = match request.huge_pages {
            HugePagePolicy::Off => false,
            HugePagePolicy::Prefer => request.memory == MemoryKind::Shared && huge::transparent_allowed(),
            HugePagePolicy::Require => true,
        };
        // The lists get their full size here. If a helper grew one, glibc would reserve a 64 MiB arena for that thread.
        let (in_progress, result) = (Vec::with_capacity(threads), Prefaulted::new(&request.range, step));
        let state = State { next: request.range.start, in_progress, result, awaited: usize::MAX, failure: None };
        Self { request, observer, step, collapse, state: Mutex::new(state), advanced: Condvar::new() }
    }

    /// Returns once every page below `address` is resident. This thread shares the work meanwhile.
    pub fn wait_until(&self, address: usize) -> Result<()> {
        self.work_until(address);
        let mut state = self.state.lock().unpoisoned();
        state.awaited = address;
        while state.failure.is_none() && state.done_until() < address {
            state = self.advanced.wait(state).unpoisoned();
        }
        state.awaited = usize::MAX;
        match &state.failure {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Takes steps until none that starts below `address` is left, or one has failed.
    fn work_until(&self, address: usize) {
        let (range, mut affinity) = (&self.request.range, None);
        let mut state = self.state.lock().unpoisoned();
        while state.failure.is_none() && state.next < range.end.min(address) {
            let step = state.next..range.end.min(round_down(state.next, self.step) + self.step);
            state.next = step.end;
            state.in_progress.push(step.start);
            drop(state);

            if let Some(first_touch) = &self.request.first_touch {
                affinity.get_or_insert_with(|| first_touch.run_on_node());
            }
            let outcome = self.take_step(&step);

            state = self.state.lock().unpoisoned();
            state.in_progress.retain(|&start| start != step.start);
            match outcome {
                Ok(true) => state.result.set_huge(step.start),
                Ok(false) => {}
                Err(error) => {
                    state.failure.get_or_insert(error.during(format_args!("at offset {}", step.start - range.start)));
                }
            }
            if state.failure.is_some() || state.done_until() >= state.awaited {
                self.advanced.notify_all();
            }
        }
    }

    /// Returns whether the step got a huge page.
    fn take_step(&self, step: &Range<usize>) -> Result<bool> {
        self.observer.before(step.len())?;
        let outcome = self.fault_in(step);
        self.observer.after(step.len());
        outcome
    }

    /// Returns whether the step got a huge page.
    fn fault_in(&self, step: &Range<usize>) -> Result<bool> {
        match self.request.memory {
            MemoryKind::Foreign { read_only } => {
                advise(step, if read_only { libc::MADV_POPULATE_READ } else { libc::MADV_POPULATE_WRITE });
                Ok(false)
            }
            MemoryKind::Hugetlb(size) => match self.populate(step, size) {
                Ok(()) => Ok(true),
                Err(error) => Err(error.advise("the NUMA node or the hugetlb cgroup has no reserved huge page left")),
            },
            MemoryKind::Private | MemoryKind::Shared => {
                if self.request.huge_pages != HugePagePolicy::Off && step.len() == self.step {
                    if self.try_huge_page(step)? {
                        return Ok(true);
                    }
                    ensure!(
                        self.request.huge_pages != HugePagePolicy::Require,
                        OutOfMemory,
                        "the system gave no transparent huge page; they are turned off or memory is fragmented, and \
                         PINNED_HUGE_PAGES_PREFER would carry on"
                    );
                }
                self.populate(step, page_size())?;
                Ok(false)
            }
        }
    }

    /// Faults in the first page of a whole step, and returns whether the step is then on one huge page.
    fn try_huge_page(&self, step: &Range<usize>) -> Result<bool> {
        let last_page_is_resident = || inspect::absent_bytes(&(step.end - 1..step.end)) == Some(0);
        let was_resident = last_page_is_resident();
        self.populate(&(step.start..step.start + page_size()), page_size())?;
        // If a write to the first page made the last one resident, both are part of one huge page.
        if !was_resident && last_page_is_resident() {
            return Ok(true);
        }
        Ok(self.collapse && (0..COLLAPSE_ATTEMPTS).any(|_| advise(step, MADV_COLLAPSE)))
    }

    /// Makes `pages` resident.
    ///
    /// A plain write scales best with threads. But a write to shared memory raises SIGBUS if no page is available, so
    /// there the kernel does the writing, and returns an error instead.
    fn populate(&self, pages: &Range<usize>, page_size: usize) -> Result<()> {
        let shared = self.request.memory != MemoryKind::Private;
        if shared && advise(pages, libc::MADV_POPULATE_WRITE) {
            return Ok(());
        }
        for address in pages.clone().step_by(page_size) {
            if shared {
                // Before Linux 5.14 there is no `MADV_POPULATE_WRITE`. Any call that writes to the page will do.
                // SAFETY: the address is in the range, which holds no data. `getcpu` writes one `u32` there.
                let written = unsafe { libc::syscall(libc::SYS_getcpu, address, 0usize, 0usize) } == 0;
                ensure!(written, OutOfMemory, "the system gave no page");
            }
            // SAFETY: the address is in the range, which is writable and holds no data.
            unsafe { (address as *mut u32).write_volatile(0) };
        }
        Ok(())
    }
}

/// The result of a prefault: which parts of the range got huge pages.
pub struct Prefaulted {
    step: usize,
    /// The start of the range, rounded down to a step.
    base: usize,
    /// For each step from `base` on, whether it got a huge page.
    is_huge: Vec<bool>,
}

impl Prefaulted {
    fn new(range: &Range<usize>, step: usize) -> Self {
        let base = round_down(range.start, step);
        Self { step, base, is_huge: vec![false; (range.end - base).div_ceil(step)] }
    }

    fn index(&self, address: usize) -> usize {
        (address - self.base) / self.step
    }

    fn set_huge(&mut self, address: usize) {
        let index = self.index(address);
        self.is_huge[index] = true;
    }

    /// Returns the page sizes of `part`, which lies within the range.
    pub fn pages(&self, part: &Range<usize>) -> Pages {
        let mut huge_bytes = 0;
        for start in (round_down(part.start, self.step)..part.end).step_by(self.step) {
            if self.is_huge[self.index(start)] {
                huge_bytes += part.end.min(start + self.step) - part.start.max(start);
            }
        }
        Pages::new(part, self.step, huge_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::mapping::Mapping;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    /// Allows this many more bytes.
    struct Quota(AtomicUsize);

    impl Observer for Quota {
        fn before(&self, bytes: usize) -> Result<()> {
            let allowed = self.0.load(Relaxed) >= bytes;
            ensure!(allowed, OutOfMemory, "over the quota");
            Ok(())
        }

        fn after(&self, bytes: usize) {
            self.0.fetch_sub(bytes, Relaxed);
        }
    }

    fn request(mapping: &Mapping, threads: usize) -> Prefault {
        let (range, threads) = (mapping.range(), Some(threads));
        Prefault { range, memory: MemoryKind::Private, huge_pages: HugePagePolicy::Off, first_touch: None, threads }
    }

    #[test]
    fn the_pages_below_an_awaited_address_are_resident_and_in_the_end_all_are() {
        let len = 8 * huge::transparent_size();
        let (mapping, quota) = (Mapping::dense(len, 1).unwrap(), Quota(len.into()));
        let half = mapping.range().start..mapping.range().start + len / 2;
        let follow = |job: &Prefaulting| {
            job.wait_until(half.end)?;
            assert_eq!(inspect::absent_bytes(&half), Some(0));
            Ok(())
        };
        // SAFETY: the mapping is new.
        unsafe { request(&mapping, 4).run(&quota, follow) }.unwrap();
        assert_eq!((inspect::absent_bytes(&mapping.range()), quota.0.into_inner()), (Some(0), 0));
    }

    #[test]
    fn a_part_counts_only_its_own_share_of_the_huge_pages() {
        let mut result = Prefaulted::new(&(150..500), 100);
        [200, 300].into_iter().for_each(|start| result.set_huge(start));
        assert_eq!([150..500, 250..310, 400..500].map(|part| result.pages(&part).huge_bytes), [200, 60, 0]);
    }

    #[test]
    fn an_observers_error_stops_the_work_and_names_the_offset() {
        let step = huge::transparent_size();
        let mapping = Mapping::dense(3 * step, 1).unwrap();
        // SAFETY: the mapping is new.
        let error = unsafe { request(&mapping, 1).run(&Quota(step.into()), |_| Ok(())) }.err().unwrap();
        assert_eq!(error.to_string(), format!("at offset {step}: over the quota"));
        assert_eq!(inspect::absent_bytes(&mapping.range()), Some(2 * step));
    }
}
