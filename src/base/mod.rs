//! What every layer uses: errors, units, options, the log, deferred clean-up and the statistics.

pub mod backing;
pub mod bookkeeping;
pub mod deferred;
pub mod error;
pub mod log;
pub mod options;
pub mod stats;
pub mod sync;
pub mod units;
