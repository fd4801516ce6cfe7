//! The page as a whole.

use super::html::{self, NOTHING, bytes, each};
use super::legend::{self, SHADES};
use super::notes;
use super::pool::{self, FreeSpace};
use crate::text::{counted, percent};
use pinned::internal::dump::{Dump, Pool, Region, Stats};
use std::cmp::Reverse;
use std::time::{Duration, UNIX_EPOCH};

/// These bound the page. Whatever they leave out is summed up in a line.
const MAX_LISTED: usize = 100;
const MAX_DRAWN: usize = 24;
const MAX_REGISTRATIONS: usize = 20;
/// The rows of all maps together, and of one.
const ALL_ROWS: usize = 48;
const MAX_ROWS: usize = 8;
/// The end of the year 9999.
const LATEST: Duration = Duration::from_secs(253_402_300_799);

/// Returns the page for a dump that [`parse`](crate::dump::parse) has validated.
pub fn render(dump: &Dump) -> String {
    let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(dump.unix_time_ms).min(LATEST));
    let (time, pid, library) =
        (time.to_string().replace('T', " ").replace('Z', " UTC"), dump.pid, html::word(&dump.library));
    format!(
        "<!doctype html>\n<html lang=en><head><meta charset=utf-8>\n\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name=viewport content=\"width=device-width, initial-scale=1\">\n\
         <title>Pinned memory of process {pid}</title>\n<style>\n{}</style></head>\n<body><main>\n\
         <h1>Pinned memory</h1><p class=faint>Process {pid} · {time} · pinned {library}</p>\n\
         {}{}{}{}{}</main></body></html>\n",
        include_str!("style.css"),
        summary(&dump.stats),
        notes::draw(dump),
        pools(&dump.pools),
        registrations(dump),
        devices(dump),
    )
}

fn summary(stats: &Stats) -> String {
    let [held, peak, limit] = [stats.held_bytes, stats.peak_held_bytes, stats.limit_bytes].map(bytes);
    let registered = match stats.registered_bytes {
        0 => String::new(),
        size => format!(" The caller has also registered {} of its own memory.", bytes(size)),
    };
    format!(
        "<section id=summary><p class=lead><b>{held}</b> held \
         <span class=faint>Peak {peak}, limit {limit}.{registered}</span></p>\n{}{}</section>\n",
        legend::bar(stats),
        legend::full(stats),
    )
}

/// Draws a table of each pool's or device's bytes by shade. `last` is the heading of one more column.
fn holdings<'a>(what: &str, last: &str, holders: impl Iterator<Item = (String, &'a Stats, String)>) -> String {
    let headings = [&[what, "Held", ""][..], &SHADES.each_ref().map(|shade| shade.name), &[last]].concat();
    let row = |(name, stats, last): (String, &Stats, String)| {
        let shades = SHADES.iter().map(|shade| html::size((shade.of)(stats)));
        [name, html::size(stats.held_bytes), legend::bar(stats)].into_iter().chain(shades).chain([last]).collect()
    };
    html::table("holdings", &headings, holders.map(row))
}

/// Summarises the rows that a table omits.
fn rest(sizes: impl ExactSizeIterator<Item = u64>, thing: &str) -> String {
    match sizes.len() as u64 {
        0 => String::new(),
        count => format!("<p class=aside>Not listed: {}, with {}.</p>", counted(count, thing), bytes(sizes.sum())),
    }
}

fn pools(pools: &[Pool]) -> String {
    if pools.is_empty() {
        return "<h2>Pools</h2><section><p>The process has no pools.</p></section>\n".into();
    }
    let mut pools: Vec<_> = pools.iter().collect();
    pools.sort_by_key(|pool| (pool.blocks.is_empty(), Reverse(pool.stats.held_bytes)));
    let drawable = pools.iter().filter(|pool| !pool.blocks.is_empty()).count();
    let drawn = drawable.min(MAX_DRAWN);
    let rows = pools.iter().take(MAX_LISTED).enumerate().map(|(id, pool)| {
        let name = if id < drawn { format!("<a href=#pool-{id}>{}</a>", html::name(pool)) } else { html::name(pool) };
        (name, &pool.stats, FreeSpace::of(pool).map_or(NOTHING.into(), |room| room.fragmentation()))
    });
    let undrawn = if drawn < drawable { format!(" Only the {drawn} largest pools are drawn.") } else { String::new() };
    // A pool of a few blocks always takes one row, so only the others share `ALL_ROWS`.
    let crowded = pools[..drawn].iter().filter(|pool| pool.blocks.len() > 100).count();
    let max_rows = (ALL_ROWS / crowded.max(1)).min(MAX_ROWS);
    format!(
        "<h2>Pools</h2><section id=pools>{}{}<p class=aside>Fragmentation is the share of a pool's free memory that \
         lies outside its largest free range.{undrawn}</p></section>\n{}",
        holdings("Pool", "Fragmen&shy;tation", rows),
        rest(pools.iter().skip(MAX_LISTED).map(|pool| pool.stats.held_bytes), "smaller pool"),
        each(pools[..drawn].iter().enumerate(), |(id, pool)| pool::draw(id, pool, max_rows)),
    )
}

fn registrations(dump: &Dump) -> String {
    if dump.registrations.is_empty() {
        return String::new();
    }
    let mut all: Vec<_> = dump.registrations.iter().collect();
    all.sort_by_key(|registration| Reverse(registration.size));
    let row = |Region { address, size, backing, numa_node, huge_bytes, .. }: &Region| {
        let node = numa_node.map_or(NOTHING.into(), |node| node.to_string());
        let huge = huge_bytes.map_or(NOTHING.into(), |huge| percent(huge, *size));
        vec![format!("<code>{address}</code>"), html::size(*size), html::word(backing), node, huge]
    };
    let headings = ["Address", "Size", "Backing", "NUMA node", "On huge pages"];
    format!(
        "<h2>The caller's registrations</h2><section id=registrations>{}{}</section>\n",
        html::table("plain", &headings, all.iter().copied().take(MAX_REGISTRATIONS).map(row)),
        rest(all.iter().skip(MAX_REGISTRATIONS).map(|registration| registration.size), "smaller registration"),
    )
}

fn devices(dump: &Dump) -> String {
    if dump.devices.is_empty() {
        return String::new();
    }
    let listed = dump.devices.iter().take(MAX_LISTED);
    let rows =
        listed.map(|device| (format!("GPU {}", device.gpu), &device.stats, html::size(device.stats.peak_held_bytes)));
    format!(
        "<h2>Device buffers</h2><section id=devices>{}\
         <p class=aside>This is memory on the GPU, and no part of the figures above.</p></section>\n",
        holdings("Device", "Peak", rows)
    )
}
