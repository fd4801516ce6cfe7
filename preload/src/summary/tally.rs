//! The calls and bytes that were taken over, and those that were left to the driver.

use crate::reason::{Attempt, Reason};
use bytesize::ByteSize;
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    Allocation,
    Registration,
    Copy,
}

#[derive(Default)]
struct Total {
    calls: u64,
    bytes: u64,
    time: Duration,
}

/// The reason is `None` for what was taken over.
pub struct Tally(BTreeMap<(Option<Reason>, Work), Total>);

impl Tally {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn add(&mut self, work: Work, bytes: usize, outcome: Attempt<Duration>) {
        let total = self.0.entry((outcome.err(), work)).or_default();
        total.calls += 1;
        total.bytes = total.bytes.saturating_add(bytes as u64);
        total.time += outcome.unwrap_or_default();
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if self.0.keys().all(|(reason, _)| reason.is_some()) {
            lines.push("took over nothing".into());
        }
        for (&(reason, work), &Total { calls, bytes, time }) in &self.0 {
            let amount = format!("{calls} {} of {}", work.noun(calls), ByteSize(bytes));
            let seconds = time.as_secs_f64();
            lines.push(match reason {
                None => format!("took over {amount} in {seconds:.3} s, at {:.1} GB/s", bytes as f64 / seconds / 1e9),
                Some(reason) => format!("left to the driver {amount}: {}", reason.text()),
            });
        }
        lines
    }
}

impl Work {
    fn noun(self, count: u64) -> &'static str {
        let forms = match self {
            Self::Allocation => ["allocation", "allocations"],
            Self::Registration => ["registration", "registrations"],
            Self::Copy => ["copy", "copies"],
        };
        forms[usize::from(count != 1)]
    }
}
