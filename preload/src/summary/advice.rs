//! Habits of a program that cost it time even when its calls are taken over.

use crate::loader;
use bytesize::ByteSize;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

/// A program pins in a loop if it unpins this often, and this many times for each buffer that it holds at once.
const MIN_CYCLES: u64 = 32;
const MIN_CYCLES_PER_BUFFER: u64 = 8;

/// Uploads are counted for each aligned stretch of this many addresses.
const STRETCH: usize = 1 << 20;
/// Memory that is uploaded this often is worth registering, once that adds up to this many bytes.
const MIN_REPEATS: usize = 4;
const MIN_REPEATED_BYTES: usize = 256 << 20;

/// Counts allocations and frees, or registrations and their ends.
pub struct PinCycles {
    held: u64,
    most_held: u64,
    unpins: u64,
}

impl PinCycles {
    pub const fn new() -> Self {
        Self { held: 0, most_held: 0, unpins: 0 }
    }

    pub fn pin(&mut self) {
        self.held += 1;
        self.most_held = self.most_held.max(self.held);
    }

    pub fn unpin(&mut self) {
        self.held = self.held.saturating_sub(1);
        self.unpins += 1;
    }

    pub fn advice(&self, habit: &str, remedy: &str) -> Option<String> {
        let Self { most_held, unpins, .. } = *self;
        (unpins >= MIN_CYCLES.max(MIN_CYCLES_PER_BUFFER * most_held)).then(|| {
            format!(
                "advice: the program {habit} {unpins} times, with at most {most_held} held at once, and waited for the \
                 GPU each time. {remedy}"
            )
        })
    }
}

/// Finds the addresses that are uploaded again and again.
pub struct RepeatedUploads {
    /// The bytes uploaded from each stretch, by its number.
    uploaded: BTreeMap<usize, usize>,
    /// The file that was mapped at the first such address, once one is found.
    file: Option<Option<PathBuf>>,
}

impl RepeatedUploads {
    pub const fn new() -> Self {
        Self { uploaded: BTreeMap::new(), file: None }
    }

    pub fn add(&mut self, source: Range<usize>) {
        for stretch in source.start / STRETCH..source.end.div_ceil(STRETCH) {
            let part = source.start.max(stretch * STRETCH)..source.end.min((stretch + 1) * STRETCH);
            let bytes = self.uploaded.entry(stretch).or_default();
            *bytes += part.len();
            if is_repeated(*bytes) {
                // By the time of the exit it may be unmapped.
                self.file.get_or_insert_with(|| loader::file_at(part.start));
            }
        }
    }

    pub fn advice(&self) -> Option<String> {
        let repeated = || self.uploaded.values().copied().filter(|&bytes| is_repeated(bytes));
        let (total, distinct) = (repeated().sum::<usize>(), repeated().count() * STRETCH);
        if total < MIN_REPEATED_BYTES {
            return None;
        }
        let (source, remedy) = match self.file.as_ref()? {
            Some(file) => {
                (format!("a mapping of {file:?}"), "Register the mapping once, with cudaHostRegisterReadOnly")
            }
            None => {
                ("pageable memory".into(), "Keep that data in pinned memory, or register it once with cudaHostRegister")
            }
        };
        let (distinct, times) = (ByteSize(distinct as u64), total / distinct);
        Some(format!(
            "advice: the program uploaded the same {distinct} of {source} about {times} times. {remedy}, and the GPU \
             reads it without the CPU."
        ))
    }
}

fn is_repeated(bytes: usize) -> bool {
    bytes >= MIN_REPEATS * STRETCH
}
