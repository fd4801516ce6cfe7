//! The statistics of a pool or of the process, and the gauges that track their peaks.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The list of statistics. Passes it to the macro `$declare`, from which [`Stats`], the dump's schema and the
/// conversion to `pinned_stats_t` are generated.
///
/// An entry is `name: type, merge;`, where `merge` is how [`Stats::add`] combines two values. A trailing `default`
/// lets a dump omit the field. Every new entry needs it, because stored dumps lack the field.
///
/// cbindgen does not expand macros, so `pinned_stats_t` is written out, with the documentation of each field. The
/// conversion does not compile unless that struct has exactly these fields, in this order.
macro_rules! with_stats_fields {
    ($declare:ident) => {
        $declare! {
            held_bytes: usize, sum;
            in_use_bytes: usize, sum;
            cached_bytes: usize, sum;
            pending_bytes: usize, sum;
            quarantined_bytes: usize, sum;
            peak_held_bytes: usize, keep;
            peak_in_use_bytes: usize, keep, default;
            limit_bytes: usize, keep;
            requested_bytes: usize, wrapping_add;
            registered_bytes: usize, keep;
            pageable_bytes: usize, sum;
            graph_bytes: usize, sum;
            largest_free_bytes: usize, max;
            in_use_blocks: usize, sum;
            free_blocks: usize, sum;
            hits: u64, sum;
            misses: u64, sum;
            failures: u64, sum;
            waits: u64, sum;
            served_bytes: u64, saturating_add, default;
            driver_ns: u64, sum, default;
        }
    };
}
pub(crate) use with_stats_fields;

/// Merges `$other` into `$total`: by `sum`, by `keep`, or by the integer method that is named.
macro_rules! merge {
    (sum, $total:expr, $other:expr) => {
        $total += $other
    };
    (keep, $total:expr, $other:expr) => {};
    ($method:ident, $total:expr, $other:expr) => {
        $total = $total.$method($other)
    };
}

macro_rules! declare_stats {
    ($($field:ident: $type:ty, $merge:ident $(, $default:ident)?;)*) => {
        /// A snapshot of the statistics. [`pinned_stats_t`](crate::ffi::pinned_stats_t) documents the fields.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $(pub $field: $type,)*
        }

        impl Stats {
            /// Adds another pool's statistics. Leaves the peaks, the limit and `registered_bytes` unchanged.
            pub(crate) fn add(&mut self, other: &Self) {
                $(merge!($merge, self.$field, other.$field);)*
            }
        }
    };
}
with_stats_fields!(declare_stats);

impl Stats {
    /// Counts a request for `size` bytes that was served.
    #[inline]
    pub(crate) fn count_served(&mut self, size: usize) {
        // The sum wraps, since one thread's release may be counted before another's acquire.
        self.requested_bytes = self.requested_bytes.wrapping_add(size);
        self.served_bytes = self.served_bytes.saturating_add(size as u64);
    }

    /// Counts the release of a block of which `size` bytes were requested.
    #[inline]
    pub(crate) fn count_released(&mut self, size: usize) {
        self.requested_bytes = self.requested_bytes.wrapping_sub(size);
    }

    /// Copies the peaks from the gauges. They are read later than the other fields, so they are clamped to agree.
    pub(crate) fn set_peaks(&mut self, held: &Gauge, in_use: &Gauge) {
        self.peak_held_bytes = held.peak().max(self.held_bytes);
        self.peak_in_use_bytes = in_use.peak().clamp(self.in_use_bytes, self.peak_held_bytes);
    }
}

/// A byte count and its peak, on cache lines of their own. A change to a pool's gauge also applies to its parent,
/// the process's gauge.
#[repr(align(128))]
pub struct Gauge {
    level: AtomicUsize,
    peak: AtomicUsize,
    parent: Option<&'static Gauge>,
}

pub static PROCESS_HELD: Gauge = Gauge::new(None);
pub static PROCESS_IN_USE: Gauge = Gauge::new(None);

impl Gauge {
    pub const fn new(parent: Option<&'static Self>) -> Self {
        Self { level: AtomicUsize::new(0), peak: AtomicUsize::new(0), parent }
    }

    pub fn level(&self) -> usize {
        self.level.load(Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    #[inline(always)]
    pub fn raise(&self, bytes: usize) {
        let raise = |gauge: &Self| {
            let level = gauge.level.fetch_add(bytes, Relaxed) + bytes;
            if level > gauge.peak.load(Relaxed) {
                gauge.peak.fetch_max(level, Relaxed);
            }
        };
        raise(self);
        if let Some(parent) = self.parent {
            raise(parent);
        }
    }

    pub fn lower(&self, bytes: usize) {
        if bytes == 0 {
            return;
        }
        self.level.fetch_sub(bytes, Relaxed);
        if let Some(parent) = self.parent {
            parent.level.fetch_sub(bytes, Relaxed);
        }
    }

    pub fn reset_peak(&self) {
        self.peak.store(self.level(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adding_a_pool_sums_its_bytes_but_not_its_limit_or_largest_free_range() {
        let pool = Stats { held_bytes: 3, limit_bytes: 5, largest_free_bytes: 2, ..Stats::default() };
        let mut total = pool;
        total.add(&Stats { served_bytes: u64::MAX, ..pool });
        total.add(&Stats { served_bytes: 1, ..pool });
        assert_eq!(total, Stats { held_bytes: 9, served_bytes: u64::MAX, ..pool });
    }

    #[test]
    fn a_release_may_be_counted_before_its_acquire() {
        let (mut releaser, mut acquirer) = (Stats::default(), Stats::default());
        releaser.count_released(10);
        acquirer.count_served(14);
        releaser.add(&acquirer);
        assert_eq!((releaser.requested_bytes, releaser.served_bytes), (4, 14));
    }

    #[test]
    fn a_gauge_moves_its_parent_and_resets_only_its_own_peak() {
        static PARENT: Gauge = Gauge::new(None);
        let gauge = Gauge::new(Some(&PARENT));
        gauge.raise(10);
        gauge.lower(4);
        gauge.reset_peak();
        assert_eq!([gauge.level(), gauge.peak(), PARENT.level(), PARENT.peak()], [6, 6, 6, 10]);
    }
}
