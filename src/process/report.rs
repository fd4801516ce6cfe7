//! The statistics and the layout of the whole process.

#![forbid(unsafe_code)]

use super::{dedicated, pool_list, registrations};
use crate::base::deferred;
use crate::base::error::Result;
use crate::base::stats::{PROCESS_HELD, PROCESS_IN_USE, Stats};
use crate::pool::{self, layout::Layout};
use crate::region::budget;

const RETRIES: usize = 16;

pub fn stats() -> Result<Stats> {
    let read = || {
        let (pools, mut sum) = pool_list::all_and_ended();
        for pool in pools {
            sum.add(&pool::stats(&pool));
        }
        sum.add(&dedicated::stats());
        (sum, ())
    };
    Ok(add_up(registrations::stats(), read)?.0)
}

/// The layout of each pool and of the dedicated regions, and the statistics that they add up to with `registered`.
pub fn layouts(registered: Stats) -> Result<(Stats, Vec<Layout>)> {
    add_up(registered, || {
        let (pools, mut sum) = pool_list::all_and_ended();
        let mut layouts: Vec<_> = pools.iter().map(|pool| pool::layout(pool)).collect();
        layouts.push(dedicated::layout());
        for layout in &layouts {
            sum.add(&layout.stats);
        }
        layouts.pop_if(|dedicated| dedicated.stats.held_bytes == 0);
        (sum, layouts)
    })
}

/// How many parts [`layouts`] would have.
pub fn part_count() -> usize {
    pool_list::all().iter().map(|pool| pool.extent_count()).sum::<usize>() + dedicated::part_count()
}

/// Completes the sum that `read` returns. Pools are read one after another, so memory that moves from one to another
/// meanwhile can count twice. A sum that is more than the process ever held is read again.
fn add_up<T>(registered: Stats, read: impl Fn() -> (Stats, T)) -> Result<(Stats, T)> {
    let mut retries = 0;
    loop {
        let (limit_bytes, deferred) = (budget::limit()?, deferred::bytes());
        let mut stats = Stats { limit_bytes, held_bytes: deferred, quarantined_bytes: deferred, ..registered };
        stats.driver_ns += registrations::driver_ns();
        let (sum, details) = read();
        stats.add(&sum);
        stats.set_peaks(&PROCESS_HELD, &PROCESS_IN_USE);
        if sum.held_bytes <= PROCESS_HELD.peak() || retries == RETRIES {
            return Ok((stats, details));
        }
        retries += 1;
    }
}
