//! The one count of all the memory that the process holds or has registered through us.
//!
//! A request has to fit under the limit, and in the headroom of the machine, the cgroups and the NUMA nodes.

mod account;
mod backoff;
mod charge;
mod limit;
mod spare;
mod watch;

pub use charge::Charge;
pub use limit::set as set_limit;
pub use spare::checks_headroom;
pub use watch::Watch;

use crate::base::error::Result;
use crate::base::options;
use crate::os::headroom;
use crate::os::numa::{self, Site};

/// The limit that was set, or else the most that could be charged at this moment.
pub fn limit() -> Result<usize> {
    options::get()?;
    match limit::get() {
        Ok(Some(limit)) => Ok(limit.bytes),
        // A percentage that cannot be worked out at this moment does not fail the statistics.
        Ok(None) | Err(_) => Ok(reach()),
    }
}

/// The most that could be charged at this moment, within the limit.
fn most() -> usize {
    match limit::get() {
        Ok(Some(limit)) => reach().min(limit.bytes),
        Ok(None) => reach(),
        Err(_) => 0,
    }
}

fn reach() -> usize {
    if !checks_headroom() {
        return headroom::installed();
    }
    let all = headroom::measure();
    let own = account::counts();
    let spare = all.iter().map(|headroom| spare::after_claims(headroom, &own)).min().unwrap_or(0);
    spare.saturating_add(own.limited())
}

/// How much more could be charged at this moment.
pub fn room() -> usize {
    most().saturating_sub(account::counts().limited())
}

/// Whether `bytes` would fit if we gave back all that we hold.
pub fn could_ever_fit(bytes: usize) -> bool {
    bytes <= most()
}

/// Refuses what a strict site cannot spare: a process that is bound to a full node is killed.
pub fn check_node(site: Site, bytes: usize) -> Result<()> {
    if !site.strict || !checks_headroom() {
        return Ok(());
    }
    match numa::memory_of(site.node) {
        Some(memory) if bytes > memory.free => {
            Err(spare::refusal(bytes, format_args!("NUMA node {}", site.node), memory.free))
        }
        _ => Ok(()),
    }
}
