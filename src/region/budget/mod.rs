//! The one count of all the memory that the process holds or has registered through us.

use crate::error::{Result, ensure, error};
use crate::options;
use crate::os::headroom;
use crate::sync::Unpoisoned;
use crate::units::{Amount, Bytes, MIB};
use std::sync::{LazyLock, Mutex};

/// Left free for page tables, the driver's own records and the rest of the program.
const MARGIN: usize = 16 * MIB;

struct Budget {
    /// Set by a call, which outranks the variable.
    limit: Option<usize>,
    charged: usize,
    /// Charged but not yet touched, so the kernel's counts do not show it.
    arriving: usize,
}

static BUDGET: Mutex<Budget> = Mutex::new(Budget { limit: None, charged: 0, arriving: 0 });

/// Bytes counted against the budget until drop.
pub struct Charge {
    bytes: usize,
    arriving: usize,
}

impl Charge {
    /// Counts `bytes`, of which `new` are not in memory yet.
    pub fn new(bytes: usize, new: usize) -> Result<Self> {
        let by_variable = limit_by_variable()?;
        let mut budget = BUDGET.lock().unpoisoned();
        if let Some(limit) = budget.limit.or(by_variable).filter(|&limit| budget.charged + bytes > limit) {
            let setting = if budget.limit.is_some() { "pinned_set_limit" } else { "PINNED_LIMIT" };
            let (bytes, charged, limit) = (Bytes(bytes), Bytes(budget.charged), Bytes(limit));
            return Err(error!(
                OutOfMemory,
                "{bytes} more is needed, and {charged} of the {limit} that {setting} allows is taken"
            ));
        }
        let others = budget.arriving;
        (budget.charged, budget.arriving) = (budget.charged + bytes, others + new);
        drop(budget);
        let charge = Self { bytes, arriving: new };
        if new > 0 {
            check_headroom(new, others)?;
        }
        Ok(charge)
    }

    /// Notes that `bytes` are now in memory.
    pub fn arrive(&mut self, bytes: usize) {
        let arrived = bytes.min(self.arriving);
        BUDGET.lock().unpoisoned().arriving -= arrived;
        self.arriving -= arrived;
    }

    /// Splits off `bytes` that are now in memory.
    pub fn settle(&mut self, bytes: usize) -> Self {
        self.arrive(bytes);
        self.bytes -= bytes;
        Self { bytes, arriving: 0 }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut budget = BUDGET.lock().unpoisoned();
        (budget.charged, budget.arriving) = (budget.charged - self.bytes, budget.arriving - self.arriving);
    }
}

fn check_headroom(new: usize, others: usize) -> Result<()> {
    let headroom = headroom::measure();
    let free = headroom.free.saturating_sub(others + MARGIN);
    let whose = headroom.cgroup.map_or("the machine".into(), |folder| format!("the cgroup {}", folder.display()));
    ensure!(new <= free, OutOfMemory, "{} is needed, and {whose} has only {} to spare", Bytes(new), Bytes(free));
    Ok(())
}

fn limit_by_variable() -> Result<Option<usize>> {
    static TOTAL: LazyLock<usize> = LazyLock::new(|| headroom::measure().total);
    Ok(options::get()?.limit.map(|amount| match amount {
        Amount::Bytes(bytes) => bytes,
        Amount::Percent(percent) => (*TOTAL as f64 * percent / 100.0) as usize,
    }))
}

/// `None` goes back to the variable, or to the headroom alone.
pub fn set_limit(limit: Option<usize>) {
    BUDGET.lock().unpoisoned().limit = limit;
}

fn set_by_call_or_variable() -> Result<Option<usize>> {
    let by_variable = limit_by_variable()?;
    Ok(BUDGET.lock().unpoisoned().limit.or(by_variable))
}

/// The limit that was set, or else the most that could be charged at this moment.
pub fn limit() -> Result<usize> {
    Ok(set_by_call_or_variable()?.unwrap_or_else(reach))
}

/// The most that could be charged at this moment, within the limit.
fn most() -> usize {
    set_by_call_or_variable().map_or(0, |limit| reach().min(limit.unwrap_or(usize::MAX)))
}

fn reach() -> usize {
    let free = headroom::measure().free.saturating_sub(MARGIN);
    let budget = BUDGET.lock().unpoisoned();
    free.saturating_add(budget.charged - budget.arriving)
}

/// How much more could be charged at this moment.
pub fn room() -> usize {
    most().saturating_sub(BUDGET.lock().unpoisoned().charged)
}

/// Whether `bytes` would fit if we gave back all that we hold.
pub fn could_ever_fit(bytes: usize) -> bool {
    bytes <= most()
}
