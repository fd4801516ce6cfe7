//! How much could be charged at this moment. Each answer measures the headroom anew.

use super::account;
use super::admission::{self, checks_headroom};
use super::limit::get as configured_limit;
use crate::base::error::Result;
use crate::base::options;
use crate::os::headroom;
use crate::os::numa::{self, NodePolicy};

/// Returns the limit that was set, or else the total that the headroom allows.
pub fn limit() -> Result<usize> {
    options::get()?;
    match configured_limit() {
        Ok(Some(limit)) => Ok(limit.bytes),
        // A percentage that cannot be computed at this moment must not fail the statistics.
        Ok(None) | Err(_) => Ok(headroom_capacity()),
    }
}

/// Returns the total that both the limit and the headroom allow.
fn capacity() -> usize {
    match configured_limit() {
        Ok(Some(limit)) => headroom_capacity().min(limit.bytes),
        Ok(None) => headroom_capacity(),
        Err(_) => 0,
    }
}

/// Returns the bytes that are charged already, plus those that the tightest scope can spare.
fn headroom_capacity() -> usize {
    if !checks_headroom() {
        return headroom::installed();
    }
    let all = headroom::measure();
    let own = account::counts();
    let spare = all.iter().map(|headroom| admission::after_claims(headroom, &own)).min().unwrap_or(0);
    spare.saturating_add(own.limited())
}

/// Returns how much more could be charged.
pub fn room() -> usize {
    capacity().saturating_sub(account::counts().limited())
}

/// Returns whether `bytes` would fit if the library released all that it holds.
pub fn could_ever_fit(bytes: usize) -> bool {
    bytes <= capacity()
}

/// Fails if `policy` is strict and its node cannot spare `bytes`. Overfilling such a node kills the process.
pub fn check_node(policy: NodePolicy, bytes: usize) -> Result<()> {
    if !policy.strict || !checks_headroom() {
        return Ok(());
    }
    match numa::memory_of(policy.node) {
        Some(memory) if bytes > memory.free => {
            Err(admission::refusal(bytes, format_args!("NUMA node {}", policy.node), memory.free))
        }
        _ => Ok(()),
    }
}
