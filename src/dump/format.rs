//! Version 1 of the format. Fields may be added to it; no name, and no word that a field holds, may change.

use super::json::{self, Object, Value};
use super::snapshot::{PoolSnapshot, Snapshot};
use crate::base::stats::Stats;
use crate::base::units::KIB;
use crate::pool::layout::{Part, Role, State};
use crate::region::{Backing, RegionInfo};
use std::io::{BufWriter, Result, Write};
use std::time::UNIX_EPOCH;

const VERSION: u64 = 1;

pub fn write(snapshot: &Snapshot, out: impl Write) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 * KIB, out);
    let written = json::document(&mut out, |dump| process(dump, snapshot)).and_then(|()| out.flush());
    // Dropping the buffer would try a failed write again.
    drop(out.into_parts());
    written
}

fn process(dump: &mut Object<impl Write>, snapshot: &Snapshot) -> Result<()> {
    let in_pools: usize = snapshot.pools.iter().map(|pool| pool.layout.stats.held_bytes).sum();
    dump.field("format", "pinned-dump")?;
    dump.field("version", VERSION)?;
    dump.field("library", env!("CARGO_PKG_VERSION"))?;
    dump.field("pid", u64::from(std::process::id()))?;
    dump.field("unix_time_ms", snapshot.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64)?;
    dump.field("leftover_bytes", snapshot.stats.held_bytes - in_pools)?;
    dump.object("stats", |object| stats(object, &snapshot.stats))?;
    dump.list("pools", &snapshot.pools, pool)?;
    dump.list("registrations", &snapshot.registrations, |object, info| {
        memory(object, info)?;
        object.field("read_only", info.read_only)
    })?;
    dump.list("devices", &snapshot.devices, |object, (gpu, buffers)| {
        object.field("gpu", *gpu as u64)?;
        object.object("stats", |object| stats(object, buffers))
    })
}

fn pool(object: &mut Object<impl Write>, PoolSnapshot { id, config, layout }: &PoolSnapshot) -> Result<()> {
    let in_regions: usize = layout.regions.iter().map(|(info, _)| info.range.len()).sum();
    let kind = match config.slots {
        Some(_) => "slots",
        None if config.dedicated => "dedicated",
        None => "mixed",
    };
    let status = match (layout.closed, layout.destroyed) {
        // A pool that was made for one request counts as destroyed from the start, but is not closed.
        (false, _) => "open",
        (true, false) => "closed",
        (true, true) => "destroyed",
    };
    object.field("id", Value::Address(*id))?;
    object.field("name", config.name.as_deref())?;
    object.field("kind", kind)?;
    object.field("status", status)?;
    object.field("block_size", config.slots.map(|slots| slots.size))?;
    object.field("max_blocks", config.slots.map(|slots| slots.max).filter(|&max| max != usize::MAX))?;
    object.field("leaving_bytes", layout.stats.held_bytes - in_regions)?;
    object.object("stats", |object| stats(object, &layout.stats))?;
    object.list("regions", &layout.regions, region)?;
    object.list("blocks", &layout.parts, block)
}

pub fn backing_word(backing: Backing) -> &'static str {
    match backing {
        Backing::Mapped => "mapped",
        Backing::Registered => "registered",
        Backing::HostAlloc => "host_alloc",
        Backing::OsLocked => "os_locked",
        Backing::Pageable => "pageable",
    }
}

fn memory(object: &mut Object<impl Write>, info: &RegionInfo) -> Result<()> {
    object.field("address", Value::Address(info.range.start))?;
    object.field("size", info.range.len())?;
    object.field("backing", backing_word(info.backing))?;
    object.field("chunk_size", info.chunks.each())?;
    object.field("numa_node", info.numa_node.and_then(|node| u64::try_from(node).ok()))?;
    object.field("huge_bytes", (info.pages.size != 0).then_some(info.pages.huge_bytes))
}

fn region(object: &mut Object<impl Write>, (info, role): &(RegionInfo, Role)) -> Result<()> {
    let role = match role {
        Role::Main => "main",
        Role::Oversize => "oversize",
        Role::Retired => "retired",
    };
    memory(object, info)?;
    object.field("write_combined", info.write_combined)?;
    object.field("role", role)
}

fn block(object: &mut Object<impl Write>, Part { range, state }: &Part) -> Result<()> {
    let word = match state {
        State::InUse(_) => "in_use",
        State::Pending => "pending",
        State::InGraph => "graph",
        State::Quarantined => "quarantined",
        State::Free => "free",
        State::Withheld => "withheld",
    };
    object.field("address", Value::Address(range.start))?;
    object.field("size", range.len())?;
    object.field("state", word)?;
    if let State::InUse(requested) = *state { object.field("requested", requested) } else { Ok(()) }
}

fn stats(object: &mut Object<impl Write>, stats: &Stats) -> Result<()> {
    object.field("held_bytes", stats.held_bytes)?;
    object.field("in_use_bytes", stats.in_use_bytes)?;
    object.field("cached_bytes", stats.cached_bytes)?;
    object.field("pending_bytes", stats.pending_bytes)?;
    object.field("quarantined_bytes", stats.quarantined_bytes)?;
    object.field("peak_held_bytes", stats.peak_held_bytes)?;
    object.field("peak_in_use_bytes", stats.peak_in_use_bytes)?;
    object.field("limit_bytes", stats.limit_bytes)?;
    object.field("requested_bytes", stats.requested_bytes)?;
    object.field("registered_bytes", stats.registered_bytes)?;
    object.field("pageable_bytes", stats.pageable_bytes)?;
    object.field("graph_bytes", stats.graph_bytes)?;
    object.field("largest_free_bytes", stats.largest_free_bytes)?;
    object.field("in_use_blocks", stats.in_use_blocks)?;
    object.field("free_blocks", stats.free_blocks)?;
    object.field("hits", stats.hits)?;
    object.field("misses", stats.misses)?;
    object.field("failures", stats.failures)?;
    object.field("waits", stats.waits)?;
    object.field("served_bytes", stats.served_bytes)?;
    object.field("driver_ns", stats.driver_ns)
}
