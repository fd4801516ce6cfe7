//! Waiting for all the work of every GPU that the process uses.

use super::epoch;
use super::event_pool::EventPool;
use crate::base::error::Result;
use crate::driver::{self, Context, Driver};

/// Remembers this thread's context for [`drain`]. The driver can list only the primary contexts.
pub fn note_current_context() {
    if let Some(driver) = driver::if_loaded()
        && let Ok(Some(context)) = driver.current_full_context()
    {
        EventPool::of(context);
    }
}

/// Waits for all the work that is queued on any GPU that the process uses.
pub fn drain() -> Result<()> {
    let Some(driver) = driver::if_present()? else { return Ok(()) };
    let mut contexts = known_contexts(driver)?;
    if contexts.is_empty() {
        // There may be a context that the library has not seen. Draining any context covers its whole GPU.
        contexts.push(driver.primary(driver.default_device())?);
    }
    contexts.iter().try_for_each(driver::drain)
}

/// Ends the uses that no event tracks, by draining the GPUs. It is called on an invalidation, which follows a device
/// reset. It does not wait if there are no such uses.
pub fn end_epoch() -> Result<()> {
    let Some(driver) = driver::if_loaded() else { return Ok(()) };
    if !epoch::has_lost_uses() && !EventPool::all().iter().any(|pool| pool.needs_drain_to_expire()) {
        return Ok(());
    }
    if driver.capabilities().has_context_ids() {
        return epoch::advance(drain);
    }
    // `drain` may create a primary context, which without ids would be mistaken for the one from before the reset.
    epoch::advance(|| known_contexts(driver)?.iter().try_for_each(driver::drain))
}

fn known_contexts(driver: &'static Driver) -> Result<Vec<Context>> {
    let mut contexts = driver.active_primaries()?;
    let current = driver.current_full_context()?;
    for context in EventPool::all().iter().map(|pool| pool.context()).chain(current) {
        // A green context keeps its primary context active, and draining that covers both.
        let covered = context.is_green() || contexts.iter().any(|other| other.is_same(&context));
        if !covered && !context.is_gone()? {
            contexts.push(context);
        }
    }
    Ok(contexts)
}
