//! The limit that `pinned_set_limit` or `PINNED_LIMIT` sets.

use crate::base::error::{Result, ensure, error};
use crate::base::options;
use crate::base::sync::Unpoisoned;
use crate::base::units::{Amount, Bytes};
use crate::os::{headroom, procfs};
use std::sync::{Mutex, OnceLock};

/// Set by `pinned_set_limit`, which overrides the variable.
static BY_CALL: Mutex<Option<usize>> = Mutex::new(None);

pub struct Limit {
    pub bytes: usize,
    /// The function or variable that set it, for messages.
    setting: &'static str,
}

impl Limit {
    /// Fails if `more` bytes on top of `charged` would exceed the limit.
    pub fn check(&self, charged: usize, more: usize) -> Result<()> {
        let (taken, limit, setting) = (Bytes(charged), Bytes(self.bytes), self.setting);
        ensure!(
            charged + more <= self.bytes,
            OutOfMemory,
            "{} more is needed, and {taken} of the {limit} that {setting} allows is taken",
            Bytes(more)
        );
        Ok(())
    }
}

/// Sets the limit. `None` restores that of the variable, if it is set.
pub fn set(limit: Option<usize>) {
    *BY_CALL.lock().unpoisoned() = limit;
}

pub fn get() -> Result<Option<Limit>> {
    let by_variable = options::get()?.limit;
    if let Some(bytes) = *BY_CALL.lock().unpoisoned() {
        return Ok(Some(Limit { bytes, setting: "pinned_set_limit" }));
    }
    let bytes = match by_variable {
        None => return Ok(None),
        Some(Amount::Bytes(bytes)) => bytes,
        Some(Amount::Percent(percent)) => (total()? as f64 * percent / 100.0) as usize,
    };
    Ok(Some(Limit { bytes, setting: "PINNED_LIMIT" }))
}

fn total() -> Result<usize> {
    static TOTAL: OnceLock<usize> = OnceLock::new();
    match procfs::cached(&TOTAL, headroom::total) {
        Ok(&total) => Ok(total),
        Err(cause) => Err(error!(OutOfMemory, "PINNED_LIMIT is a percentage, and {cause}")),
    }
}
