//! The section of one pool.

use super::html::{self, NOTHING, bytes, each};
use super::{legend, map};
use crate::text::{counted, number, percent};
use pinned::internal::dump::{Address, Block, Pool, Region, State, kind, role, status};
use std::collections::{BTreeMap, BTreeSet};

/// The maximum number of backings, and of NUMA nodes, that are listed.
const MAX_TAGS: usize = 8;

/// The free ranges that the next request can be served from.
pub struct FreeSpace {
    pub bytes: u64,
    pub largest: u64,
}

impl FreeSpace {
    /// Returns `None` unless the pool is open, serves mixed sizes and has free memory. Other pools do not fragment.
    pub fn of(pool: &Pool) -> Option<Self> {
        let region = |at: Address| &pool.regions[pool.regions.partition_point(|region| region.address.0 <= at.0) - 1];
        let serves = |block: &&Block| region(block.address).role.as_deref() == Some(role::MAIN);
        let sizes = || pool.blocks_in(State::Free).filter(serves).map(|block| block.size);
        let largest = sizes().max().filter(|_| pool.kind == kind::MIXED && pool.status == status::OPEN)?;
        Some(Self { bytes: sizes().sum(), largest })
    }

    pub fn scattered(&self) -> u64 {
        self.bytes - self.largest
    }

    pub fn fragmentation(&self) -> String {
        percent(self.scattered(), self.bytes)
    }
}

pub fn draw(id: usize, pool: &Pool, max_rows: usize) -> String {
    format!(
        "<section class=pool id=pool-{id}><header><h3>{}</h3><ul class=tags>{}</ul></header>\n{}{}{}{}</section>\n",
        html::name(pool),
        each(tags(pool), |tag| format!("<li>{tag}</li>")),
        legend::short(&pool.stats),
        map::draw(id, &pool.blocks, max_rows),
        figures(pool),
        sizes(pool),
    )
}

fn tags(pool: &Pool) -> Vec<String> {
    let kind = match (pool.block_size, pool.kind.as_ref()) {
        (Some(size), _) => format!("slots of {}", bytes(size)),
        (None, kind::MIXED) => "mixed sizes".into(),
        (None, other) => html::word(other),
    };
    let sum = |of: fn(&Region) -> u64| pool.regions.iter().map(of).sum::<u64>();
    let huge = sum(|region| region.huge_bytes.unwrap_or(0));
    let retired = sum(|region| if region.role.as_deref() == Some(role::RETIRED) { region.size } else { 0 });
    let backings: BTreeSet<_> = pool.regions.iter().map(|region| region.backing.as_ref()).collect();
    let nodes: BTreeSet<_> = pool.regions.iter().filter_map(|region| region.numa_node).collect();
    let mut tags = vec![kind];
    tags.extend((pool.status != status::OPEN).then(|| html::word(&pool.status)));
    tags.extend(backings.into_iter().take(MAX_TAGS).map(html::word));
    tags.push(counted(pool.regions.len() as u64, "region"));
    tags.extend(nodes.into_iter().take(MAX_TAGS).map(|node| format!("NUMA node {node}")));
    tags.extend((huge > 0).then(|| format!("{} on huge pages", bytes(huge))));
    tags.extend((retired > 0).then(|| format!("{} retired", bytes(retired))));
    tags
}

fn figures(pool: &Pool) -> String {
    let stats = &pool.stats;
    let limit = if stats.limit_bytes > 0 { format!(", limit {}", bytes(stats.limit_bytes)) } else { String::new() };
    let held = ("Held", bytes(stats.held_bytes), format!("peak {}{limit}", bytes(stats.peak_held_bytes)));
    let rounding = format!(
        "{} of their size is rounding",
        percent(stats.in_use_bytes - stats.requested_bytes, stats.in_use_bytes)
    );
    let ranges = counted(stats.free_blocks, "free range");
    let fragmentation =
        |room: FreeSpace| ("Fragmentation", room.fragmentation(), format!("{ranges}, up to {}", bytes(room.largest)));
    let idle = match pool.block_size {
        Some(_) => Some(("Free slots", number(stats.free_blocks), "available without growing".into())),
        None => FreeSpace::of(pool).map(fragmentation),
    };
    let [misses, waits, failures] = [stats.misses, stats.waits, stats.failures].map(number);
    let served = number(stats.hits.saturating_add(stats.misses));
    let requests = ("Requests served", served, format!("{misses} grew the pool, {waits} waited, {failures} failed"));
    html::figures(
        [held, ("Blocks in use", number(stats.in_use_blocks), rounding)].into_iter().chain(idle).chain([requests]),
    )
}

/// The blocks in use beside the free ranges, in steps of four times the size.
fn sizes(pool: &Pool) -> String {
    const COLUMNS: [State; 2] = [State::InUse, State::Free];
    let mut steps = BTreeMap::<u32, [(u64, u64); COLUMNS.len()]>::new();
    for (column, state) in COLUMNS.into_iter().enumerate() {
        for block in pool.blocks_in(state) {
            // From 1 KiB to 1 TiB, where the last step takes all the rest.
            let (count, sum) = &mut steps.entry((block.size.ilog2() / 2).clamp(4, 20)).or_default()[column];
            (*count, *sum) = (*count + 1, *sum + block.size);
        }
    }
    let Some(most) = steps.values().flatten().map(|&(_, sum)| sum).max() else { return String::new() };
    let row = |(&step, columns): (&u32, &[(u64, u64); COLUMNS.len()])| {
        let (from, below) = (bytes(1 << (2 * step)), bytes(4 << (2 * step)));
        let mut cells = vec![match step {
            4 => format!("under {below}"),
            20 => format!("from {from}"),
            _ => format!("{from} – {below}"),
        }];
        for (&(count, sum), state) in columns.iter().zip(COLUMNS) {
            let (class, width) = (legend::SHADES[legend::shade_of(state)].class, 100.0 * sum as f64 / most as f64);
            cells.extend(match count {
                0 => [NOTHING.into(), NOTHING.into(), String::new()],
                _ => [number(count), html::size(sum), format!("<i class={class} style=width:{width:.1}%></i>")],
            });
        }
        cells
    };
    let table =
        html::table("sizes", &["Size", "In use", "Total", "", "Free ranges", "Total", ""], steps.iter().map(row));
    let open = if FreeSpace::of(pool).is_some() && steps.len() > 3 { " open" } else { "" };
    format!("<details{open}><summary>Blocks and free ranges by size</summary>{table}</details>\n")
}
