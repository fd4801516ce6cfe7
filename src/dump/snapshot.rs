//! Copies the library's bookkeeping into a [`Dump`], which keeps no pool, memory or file alive.

use super::schema::{self, Block, Device, Dump, Pool, Region, State, kind, role, status};
use crate::base::bookkeeping;
use crate::base::error::Result;
use crate::device;
use crate::os::numa;
use crate::pool::layout::{self, Layout};
use crate::process::{registrations, report};
use crate::region::RegionInfo;
use std::time::{SystemTime, UNIX_EPOCH};

/// The peak size of a snapshot's lists, for each block or free range.
const BYTES_PER_EXTENT: usize = 256;

pub fn take() -> Result<Dump> {
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    bookkeeping::check_list(report::part_count(), BYTES_PER_EXTENT)?;

    let (infos, registered) = registrations::list();
    let registrations =
        infos.into_iter().map(|info| Region { read_only: Some(info.read_only), ..describe_memory(&info) }).collect();
    // The totals are summed from these same copies, so the dump adds up even while other threads allocate.
    let (stats, layouts) = report::layouts(registered)?;
    let pools: Vec<_> = layouts.into_iter().map(describe_pool).collect();
    let in_pools: u64 = pools.iter().map(|pool| pool.stats.held_bytes).sum();
    let mut devices = Vec::new();
    for gpu in device::gpus() {
        devices.push(Device { gpu: gpu as u64, stats: device::stats(gpu)?.into() });
    }
    Ok(Dump {
        format: schema::FORMAT.into(),
        version: schema::VERSION,
        library: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id().into(),
        unix_time_ms: time.as_millis() as u64,
        leftover_bytes: stats.held_bytes as u64 - in_pools,
        stats: stats.into(),
        pools,
        registrations,
        devices,
    })
}

fn describe_pool(layout: Layout) -> Pool {
    let in_regions: usize = layout.regions.iter().map(|(info, _)| info.range.len()).sum();
    let (kind, block_size, max_blocks) = match layout.kind {
        layout::Kind::Mixed => (kind::MIXED, None, None),
        layout::Kind::Slots(size, max) => (kind::SLOTS, Some(size as u64), max.map(|max| max as u64)),
        layout::Kind::Dedicated => (kind::DEDICATED, None, None),
    };
    let status = match layout.status {
        layout::Status::Open => status::OPEN,
        layout::Status::Closed => status::CLOSED,
        layout::Status::Destroyed => status::DESTROYED,
    };
    Pool {
        id: layout.address.into(),
        name: layout.name,
        kind: kind.into(),
        status: status.into(),
        block_size,
        max_blocks,
        leaving_bytes: (layout.stats.held_bytes - in_regions) as u64,
        stats: layout.stats.into(),
        regions: layout.regions.iter().map(|(info, role)| describe_region(info, *role)).collect(),
        blocks: layout.parts.iter().map(describe_block).collect(),
    }
}

/// Fills the fields that a pool's region and a registration have in common.
fn describe_memory(info: &RegionInfo) -> Region {
    let numa_node = info.numa_node.or_else(|| numa::node_of(info.range.start));
    Region {
        address: info.range.start.into(),
        size: info.range.len() as u64,
        backing: schema::backing_word(info.backing).into(),
        chunk_size: Some(info.chunks.each() as u64),
        numa_node: numa_node.and_then(|node| u64::try_from(node).ok()),
        huge_bytes: (info.pages.size != 0).then_some(info.pages.huge_bytes as u64),
        write_combined: None,
        role: None,
        read_only: None,
    }
}

fn describe_region(info: &RegionInfo, role: layout::Role) -> Region {
    let role = match role {
        layout::Role::Main => role::MAIN,
        layout::Role::Oversize => role::OVERSIZE,
        layout::Role::Retired => role::RETIRED,
    };
    Region { write_combined: Some(info.write_combined), role: Some(role.into()), ..describe_memory(info) }
}

fn describe_block(part: &layout::Part) -> Block {
    let (state, requested) = match part.state {
        layout::State::InUse(requested) => (State::InUse, Some(requested as u64)),
        layout::State::Pending => (State::Pending, None),
        layout::State::InGraph => (State::Graph, None),
        layout::State::Quarantined => (State::Quarantined, None),
        layout::State::Free => (State::Free, None),
        layout::State::Withheld => (State::Withheld, None),
    };
    Block { address: part.range.start.into(), size: part.range.len() as u64, state, requested }
}
