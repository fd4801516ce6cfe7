//! Checks the invariants of a dump's ranges and sums. If they hold, no sum or difference in the report can overflow.

use crate::text;
use anyhow::{Context, Result, ensure};
use pinned::internal::dump::{Address, Dump, Pool, Region, State, Stats};
use std::ops::Range;

type Field = (&'static str, fn(&Stats) -> u64);

/// The statistics whose value for the process is exactly the sum over its pools.
const SUMMED: [Field; 4] = [
    ("in_use_bytes", |stats| stats.in_use_bytes),
    ("cached_bytes", |stats| stats.cached_bytes),
    ("pending_bytes", |stats| stats.pending_bytes),
    ("graph_bytes", |stats| stats.graph_bytes),
];

pub fn dump(dump: &Dump) -> Result<()> {
    for (index, each) in dump.pools.iter().enumerate() {
        pool(each).with_context(|| format!("pool {} ({})", index + 1, text::pool_label(each)))?;
    }
    for device in &dump.devices {
        stats(&device.stats).with_context(|| format!("GPU {}", device.gpu))?;
    }
    regions(&dump.registrations, "registration")?;
    process(dump).context("the process")
}

fn process(dump: &Dump) -> Result<()> {
    let of_pools = |field: fn(&Stats) -> u64| dump.pools.iter().map(move |pool| field(&pool.stats));
    stats(&dump.stats)?;
    for (name, field) in SUMMED {
        adds_up(name, field(&dump.stats), "the pools", of_pools(field))?;
    }
    let held = of_pools(|stats| stats.held_bytes).chain([dump.leftover_bytes]);
    adds_up("held_bytes", dump.stats.held_bytes, "the pools and leftover_bytes", held)?;
    let registered = dump.registrations.iter().map(|registration| registration.size);
    adds_up("registered_bytes", dump.stats.registered_bytes, "the registrations", registered)
}

fn pool(pool: &Pool) -> Result<()> {
    let in_regions = regions(&pool.regions, "region")?;
    let in_blocks = runs(pool.blocks.iter().map(|block| (block.address, block.size)), "block")?;
    if let Some(at) = first_difference(&in_regions, &in_blocks) {
        anyhow::bail!("the blocks do not cover the regions exactly, at {at:#x}");
    }
    for block in &pool.blocks {
        ensure!(
            block.requested.unwrap_or(0) <= block.size,
            "the block at {} is smaller than what was requested",
            block.address
        );
    }
    let (own, sizes) = (&pool.stats, |state| pool.blocks_in(state).map(|block| block.size));
    adds_up("in_use_bytes", own.in_use_bytes, "its blocks", sizes(State::InUse))?;
    adds_up("in_use_blocks", own.in_use_blocks, "its blocks", sizes(State::InUse).map(|_| 1))?;
    adds_up("pending_bytes", own.pending_bytes, "its blocks", sizes(State::Pending).chain(sizes(State::Graph)))?;
    adds_up("graph_bytes", own.graph_bytes, "its blocks", sizes(State::Graph))?;
    adds_up("quarantined_bytes", own.quarantined_bytes, "its blocks", sizes(State::Quarantined))?;
    let idle = sizes(State::Free).chain(sizes(State::Withheld)).chain([pool.leaving_bytes]);
    adds_up("cached_bytes", own.cached_bytes, "its blocks and leaving_bytes", idle)?;
    stats(own)
}

fn stats(stats: &Stats) -> Result<()> {
    let parts = [stats.in_use_bytes, stats.cached_bytes, stats.pending_bytes, stats.quarantined_bytes];
    adds_up("held_bytes", stats.held_bytes, "its four parts", parts)?;
    ensure!(stats.graph_bytes <= stats.pending_bytes, "graph_bytes is above pending_bytes");
    ensure!(stats.requested_bytes <= stats.in_use_bytes, "requested_bytes is above in_use_bytes");
    ensure!(stats.largest_free_bytes <= stats.cached_bytes, "largest_free_bytes is above cached_bytes");
    Ok(())
}

fn adds_up(name: &str, stated: u64, source: &str, parts: impl IntoIterator<Item = u64>) -> Result<()> {
    let sum: u128 = parts.into_iter().map(u128::from).sum();
    ensure!(sum == stated.into(), "{name} is {stated}, but {source} add up to {sum}");
    Ok(())
}

fn regions(regions: &[Region], what: &str) -> Result<Vec<Range<u64>>> {
    let runs = runs(regions.iter().map(|region| (region.address, region.size)), what)?;
    for Region { address, size, huge_bytes, .. } in regions {
        ensure!(huge_bytes.is_none_or(|huge| huge <= *size), "the {what} at {address} is smaller than its huge_bytes");
    }
    Ok(runs)
}

/// Checks that the ranges are sorted and disjoint, and returns them with adjacent ones merged.
fn runs(ranges: impl Iterator<Item = (Address, u64)>, what: &str) -> Result<Vec<Range<u64>>> {
    let mut runs: Vec<Range<u64>> = Vec::new();
    for (at @ Address(start), size) in ranges {
        ensure!(size > 0, "the {what} at {at} has no size");
        let end = start.checked_add(size).with_context(|| format!("the {what} at {at} runs past the last address"))?;
        match runs.last_mut().filter(|last| last.end >= start) {
            Some(last) => {
                ensure!(last.end == start, "the {what} at {at} overlaps the one before it, or is out of order");
                last.end = end;
            }
            None => runs.push(start..end),
        }
    }
    Ok(runs)
}

/// Returns the lowest address that only one of the two lists covers.
fn first_difference(one: &[Range<u64>], other: &[Range<u64>]) -> Option<u64> {
    let edges = |runs: &[Range<u64>]| runs.iter().flat_map(|run| [run.start, run.end]).collect::<Vec<_>>();
    let (one, other) = (edges(one), edges(other));
    let same = one.iter().zip(&other).take_while(|(left, right)| left == right).count();
    one.get(same).into_iter().chain(other.get(same)).min().copied()
}
