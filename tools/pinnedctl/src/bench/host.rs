//! Pinning memory, and serving blocks from a pool.

use super::results::{Measurement, median};
use crate::text::counted;
use anyhow::{Result, ensure};
use pinned::internal::{self, Bytes, KIB};
use pinned::{Backing, Memory, Pool};
use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

const BLOCK: usize = 64 * KIB;
const ROUND: Duration = Duration::from_millis(40);
const PAIRS_PER_CLOCK_READ: u32 = 256;

pub fn pinning(memory: Memory, backing: Backing, size: usize) -> Measurement {
    let pin = move |bytes| {
        let start = Instant::now();
        // The pool is dropped after the clock is read.
        let _pool = Pool::builder().name("bench").memory(memory.backing(backing)).initial_bytes(bytes).build()?;
        Ok(bytes as f64 / start.elapsed().as_nanos() as f64)
    };
    Measurement {
        name: format!("pin.{}", internal::backing_word(backing)),
        work: format!("Pin {} memory", backing.name()),
        unit: "GB/s",
        // The first call also creates the context, so it is not timed.
        run: Box::new(move || {
            pin(1)?;
            Ok(vec![(None, median(3, || pin(size))?)])
        }),
    }
}

/// Times acquires and releases on one thread, or on `several` that share the pool.
pub fn warm_pairs(memory: Memory, several: Option<usize>) -> Measurement {
    let threads = several.map_or(1, |count| count.max(2));
    let run = move || {
        ensure!(several != Some(1), "the process may use only one CPU");
        let pool = Pool::builder().name("bench").memory(memory).build()?;
        let round = || {
            thread::scope(|scope| {
                let start = |_| thread::Builder::new().spawn_scoped(scope, || time_pairs(&pool));
                let running = (0..threads).map(start).collect::<Result<Vec<_>, _>>()?;
                let times = running.into_iter().map(|thread| thread.join().expect("the library does not panic"));
                Ok(times.sum::<Result<f64>>()? / threads as f64)
            })
        };
        Ok(vec![(None, median(5, round)?)])
    };
    Measurement {
        name: if several.is_some() { "pair.threads" } else { "pair.one_thread" }.into(),
        work: format!("Acquire and release {}, {}", Bytes(BLOCK), counted(threads as u64, "thread")),
        unit: "ns",
        run: Box::new(run),
    }
}

/// Returns the nanoseconds for one acquire and release.
fn time_pairs(pool: &Pool) -> Result<f64> {
    let batch = || (0..PAIRS_PER_CLOCK_READ).try_for_each(|_| pool.acquire(black_box(BLOCK)).map(drop));
    batch()?;
    let (start, mut pairs) = (Instant::now(), 0);
    while pairs == 0 || start.elapsed() < ROUND {
        batch()?;
        pairs += PAIRS_PER_CLOCK_READ;
    }
    Ok(start.elapsed().as_nanos() as f64 / f64::from(pairs))
}
