//! The choice between cached and streaming stores for a staged copy.
//!
//! Cached stores are faster where the staging stays in a cache that the GPU reads from, and much slower where the cores
//! have to take its lines from each other. That differs between machines of one kind, so a copier times its own large
//! copies.

use crate::base::error::Result;
use crate::base::sync::Unpoisoned;
use crate::base::units::MIB;
use crate::driver::Direction;
use std::sync::Mutex;
use std::time::Instant;

/// A shorter copy is too short to measure a rate.
const MIN_TIMED: usize = 64 * MIB;
/// A download that is too short to time streams up to this size, unless its destination can stay in the caller's cache.
const MAX_STREAMED_DOWNLOAD: usize = 8 * MIB;
const CORE_CACHE: usize = 2 * MIB;
/// One timed copy in this many tries the slower kind of stores again.
const RETRY_EVERY: u32 = 16;

pub struct StorePolicy {
    /// Whether to stream, if the copier's configuration says.
    forced: Option<bool>,
    /// One for each direction.
    histories: [Mutex<History>; 2],
}

#[derive(Default)]
struct History {
    /// Bytes a second with cached stores and with streaming ones, or 0 until they are tried.
    rates: [f64; 2],
    copies: u32,
}

impl History {
    /// Returns whether the next copy streams.
    fn choose(&mut self) -> bool {
        self.copies = self.copies.wrapping_add(1);
        match self.rates {
            [0.0, _] => false,
            [_, 0.0] => true,
            [cached, streaming] if self.copies.is_multiple_of(RETRY_EVERY) => streaming <= cached,
            [cached, streaming] => streaming > cached,
        }
    }

    /// A copy can be slow for other reasons, such as a busy stream, so one copy lowers a rate by a tenth at most.
    fn record(&mut self, streaming: bool, rate: f64) {
        let known = &mut self.rates[usize::from(streaming)];
        *known = rate.max(0.9 * *known);
    }
}

impl StorePolicy {
    pub fn new(forced: Option<bool>) -> Self {
        Self { forced, histories: Default::default() }
    }

    /// Runs `copy`, and tells it whether to use streaming stores.
    pub fn run(
        &self,
        direction: Direction,
        len: usize,
        has_workers: bool,
        copy: impl FnOnce(bool) -> Result<()>,
    ) -> Result<()> {
        if let Some(streaming) = self.forced {
            return copy(streaming);
        }
        if len < MIN_TIMED {
            return copy(streams_untimed(direction, len, has_workers));
        }
        let history = &self.histories[direction as usize];
        let streaming = history.lock().unpoisoned().choose();
        let start = Instant::now();
        copy(streaming)?;
        history.lock().unpoisoned().record(streaming, len as f64 / start.elapsed().as_secs_f64());
        Ok(())
    }
}

fn streams_untimed(direction: Direction, len: usize, has_workers: bool) -> bool {
    // Only the GPU reads an upload's staging, while the caller is about to read a download.
    direction == Direction::Up || (len <= MAX_STREAMED_DOWNLOAD && (has_workers || len > CORE_CACHE))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how many of `copies` stream, on a machine with these rates.
    fn streamed(history: &mut History, rates: [f64; 2], copies: usize) -> usize {
        let mut one = || {
            let streaming = history.choose();
            history.record(streaming, rates[usize::from(streaming)]);
            streaming
        };
        (0..copies).filter(|_| one()).count()
    }

    #[test]
    fn a_short_download_that_the_caller_makes_alone_stays_in_its_cache() {
        let streams = |len, has_workers| streams_untimed(Direction::Down, len, has_workers);
        assert_eq!([streams(MIB, false), streams(MIB, true), streams(4 * MIB, false)], [false, true, true]);
    }

    #[test]
    fn the_faster_stores_are_chosen_and_a_change_is_noticed() {
        let mut history = History::default();
        assert_eq!(streamed(&mut history, [47.0, 42.0], 32), 3);
        streamed(&mut history, [1.0, 1.0], 1);
        assert_eq!(streamed(&mut history, [47.0, 42.0], 14), 0);
        assert!(streamed(&mut history, [23.0, 32.0], 64) >= 54);
    }
}
