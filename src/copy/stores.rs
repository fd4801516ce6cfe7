//! Whether the CPU writes through its caches or around them.
//!
//! Cached stores win where the staging stays in a cache that the GPU reads from, and lose badly where the cores have to
//! take its lines from each other. That differs between machines of one kind, so a copier times its own large copies.

use crate::base::error::Result;
use crate::base::sync::Unpoisoned;
use crate::base::units::MIB;
use crate::driver::copy::Direction;
use std::sync::Mutex;
use std::time::Instant;

/// A shorter copy is over before its rate shows.
const TIMED_FROM: usize = 64 * MIB;
/// One large copy in so many tries the slower way again.
const RETRY_EVERY: u32 = 16;

pub struct Stores {
    /// Whether to stream, if the caller has said.
    named: Option<bool>,
    records: [Mutex<Record>; 2],
}

#[derive(Default)]
struct Record {
    /// Bytes a second with cached stores and with streaming ones, or 0 until they are tried.
    rates: [f64; 2],
    copies: u32,
}

impl Record {
    fn choose(&mut self) -> bool {
        self.copies = self.copies.wrapping_add(1);
        match self.rates {
            [0.0, _] => false,
            [_, 0.0] => true,
            [cached, streaming] => (streaming > cached) != self.copies.is_multiple_of(RETRY_EVERY),
        }
    }

    /// A copy can be slow for other reasons, such as a busy stream, so a lower rate is believed only slowly.
    fn note(&mut self, streaming: bool, rate: f64) {
        let known = &mut self.rates[usize::from(streaming)];
        *known = rate.max(0.9 * *known);
    }
}

impl Stores {
    pub fn new(named: Option<bool>) -> Self {
        Self { named, records: Default::default() }
    }

    /// Runs `copy`, which is told whether to stream.
    pub fn run(&self, direction: Direction, len: usize, copy: impl FnOnce(bool) -> Result<()>) -> Result<()> {
        // Nobody reads a short upload's staging but the GPU, and the program is about to read a short download.
        if let Some(streaming) = self.named.or((len < TIMED_FROM).then_some(direction == Direction::Up)) {
            return copy(streaming);
        }
        let record = || self.records[direction as usize].lock().unpoisoned();
        let (streaming, start) = (record().choose(), Instant::now());
        copy(streaming).map(|()| record().note(streaming, len as f64 / start.elapsed().as_secs_f64()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `copies` stream, on a machine with these rates.
    fn streamed(record: &mut Record, rates: [f64; 2], copies: usize) -> usize {
        let mut one = || {
            let streaming = record.choose();
            record.note(streaming, rates[usize::from(streaming)]);
            streaming
        };
        (0..copies).filter(|_| one()).count()
    }

    #[test]
    fn the_faster_way_is_taken_and_a_change_is_noticed() {
        let mut record = Record::default();
        assert_eq!(streamed(&mut record, [47.0, 42.0], 32), 3);
        streamed(&mut record, [1.0, 1.0], 1);
        assert_eq!(streamed(&mut record, [47.0, 42.0], 14), 0);
        assert!(streamed(&mut record, [23.0, 32.0], 64) >= 54);
    }
}
