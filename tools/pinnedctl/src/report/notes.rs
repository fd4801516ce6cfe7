//! Warnings about a dump, each with its remedy.

use super::html::{bytes, each};
use super::pool::FreeSpace;
use crate::text::counted;
use pinned::internal::dump::{Dump, status};

/// Fragmentation is mentioned once it affects this many bytes, and most of a pool's free memory.
const SCATTERED: u64 = 64 << 20;

pub fn draw(dump: &Dump) -> String {
    let (stats, pools) = (&dump.stats, || dump.pools.iter());
    let abandoned = pools().filter(|pool| pool.status == status::DESTROYED).map(|pool| pool.stats.in_use_bytes).sum();
    let costly = |room: &FreeSpace| room.scattered() >= SCATTERED.max(room.largest);
    let scattered = pools().filter_map(FreeSpace::of).filter(costly).map(|room| room.scattered()).sum();
    let by_size = [
        (
            stats.quarantined_bytes - dump.leftover_bytes,
            "is in quarantine",
            "A use could not be recorded, or the GPU faulted. <code>pinned_invalidate</code> recovers it.",
        ),
        (dump.leftover_bytes, "could not be freed", "The driver refused. <code>pinned_trim</code> tries again."),
        (stats.pageable_bytes, "is not pinned", "Copies of it are slow. <code>pinnedctl doctor</code> may tell why."),
        (abandoned, "is still in use in destroyed pools", "It stays until its blocks are freed."),
        (
            scattered,
            "of cached memory is fragmented",
            "A pool grows for any block above its largest free range. Give long-lived blocks a pool of their own.",
        ),
    ];
    let note = |finding: String, advice| format!("<li><b>{finding}.</b> {advice}</li>");
    let mut notes = each(by_size.into_iter().filter(|&(size, ..)| size > 0), |(size, finding, advice)| {
        note(format!("{} {finding}", bytes(size)), advice)
    });
    if stats.failures > 0 {
        let finding = format!("{} failed", counted(stats.failures, "request"));
        notes += &note(finding, "A pool or the process was at its limit, or memory could not be pinned.");
    }
    if notes.is_empty() { notes } else { format!("<ul class=notes>{notes}</ul>\n") }
}
