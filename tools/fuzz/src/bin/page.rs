//! Dumps that add up, with extreme figures and any names. Few of the `dump` fuzzer's inputs get as far as the page.

#![no_main]

use pinned_fuzz::Dice;
use serde_json::{Value, json};
use std::io::Write;

const STATES: [&str; 6] = ["in_use", "pending", "graph", "quarantined", "free", "withheld"];

/// The bytes in each of `STATES`, and the blocks in use.
#[derive(Default)]
struct Sums([u64; 6], u64);

struct Writer<'a> {
    dice: Dice<'a>,
    /// The first address that is not taken. Every size comes out of what lies above, so no sum overflows.
    next: u64,
    process: Sums,
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let dump = Writer { dice: Dice(bytes), next: 0, process: Sums::default() }.dump();
    let mut file = pinned_fuzz::scratch_file();
    file.write_all(dump.to_string().as_bytes()).unwrap();
    pinned_fuzz::report(file).expect("the dump is sound");
});

impl Writer<'_> {
    fn number(&mut self) -> u64 {
        let shift = self.dice.below(65) as u32;
        (self.dice.byte() as u64).checked_shl(shift).unwrap_or(u64::MAX)
    }

    fn up_to(&mut self, most: u64) -> u64 {
        self.number().min(most)
    }

    fn count(&mut self, many: usize) -> usize {
        if self.dice.one_in(16) { self.dice.below(many) } else { self.dice.below(4) }
    }

    fn word(&mut self, usual: &[&str]) -> String {
        if !self.dice.one_in(4) {
            return self.dice.pick(usual).into();
        }
        let bytes: Vec<_> = (0..self.count(200) * 3).map(|_| self.dice.byte() as u8).collect();
        String::from_utf8_lossy(&bytes).into()
    }

    fn take(&mut self) -> u64 {
        // What is kept back leaves a byte for each range that can follow.
        let size = self.up_to((u64::MAX - (1 << 32)).saturating_sub(self.next)).max(1);
        self.next += size;
        size
    }

    fn stats(&mut self, &Sums([in_use, pending, graph, quarantined, free, withheld], blocks): &Sums) -> Value {
        let mut stats = json!({
            "held_bytes": in_use + pending + graph + quarantined + free + withheld,
            "in_use_bytes": in_use, "cached_bytes": free + withheld, "pending_bytes": pending + graph,
            "graph_bytes": graph, "quarantined_bytes": quarantined, "in_use_blocks": blocks,
            "requested_bytes": self.up_to(in_use), "largest_free_bytes": self.up_to(free), "registered_bytes": 0,
        });
        for name in "peak_held_bytes limit_bytes pageable_bytes free_blocks hits misses failures waits".split(' ') {
            stats[name] = self.number().into();
        }
        stats
    }

    /// The region from `start` to the next free address.
    fn region(&mut self, start: u64) -> Value {
        let size = self.next - start;
        json!({
            "address": format!("{start:#x}"), "size": size, "backing": self.word(&["mapped", "os_locked", "pageable"]),
            "numa_node": self.dice.one_in(2).then(|| self.number()),
            "huge_bytes": self.dice.one_in(2).then(|| self.up_to(size)),
            "role": self.word(&["main", "oversize", "retired"]),
        })
    }

    fn pool(&mut self) -> Value {
        let (mut regions, mut blocks, mut sums) = (Vec::new(), Vec::new(), Sums::default());
        for _ in 0..self.count(12) {
            self.next += self.dice.below(2) as u64;
            let start = self.next;
            for _ in 0..=self.count(256) {
                let (address, size, state) = (format!("{:#x}", self.next), self.take(), self.dice.below(STATES.len()));
                blocks.push(json!({"address": address, "size": size, "state": STATES[state]}));
                for sums in [&mut sums, &mut self.process] {
                    sums.0[state] += size;
                    sums.1 += u64::from(state == 0);
                }
            }
            regions.push(self.region(start));
        }
        json!({
            "id": format!("{:#x}", self.number()), "name": self.word(&["", "staging", "<script>"]),
            "kind": self.word(&["mixed", "slots"]), "status": self.word(&["open", "closed"]),
            "block_size": self.dice.one_in(4).then(|| self.number()), "leaving_bytes": 0,
            "stats": self.stats(&sums), "regions": regions, "blocks": blocks,
        })
    }

    fn dump(mut self) -> Value {
        let pools: Vec<_> = (0..self.count(128)).map(|_| self.pool()).collect();
        let (sums, first) = (std::mem::take(&mut self.process), self.next);
        let registrations: Vec<_> = (0..self.count(32))
            .map(|_| {
                let start = self.next;
                self.take();
                self.region(start)
            })
            .collect();
        let mut stats = self.stats(&sums);
        stats["registered_bytes"] = (self.next - first).into();
        let devices: Vec<_> =
            (0..self.count(128)).map(|_| json!({"gpu": self.number(), "stats": self.stats(&sums)})).collect();
        json!({
            "format": "pinned-dump", "version": 1, "library": self.word(&["0.1.0"]), "pid": self.number(),
            "unix_time_ms": self.number(), "leftover_bytes": 0, "stats": stats, "pools": pools,
            "registrations": registrations, "devices": devices,
        })
    }
}
