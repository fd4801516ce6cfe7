//! The one count of all the memory that the process holds or has registered through us.

use crate::error::{Result, ensure};
use crate::os::headroom;
use crate::sync::Unpoisoned;
use crate::units::{Bytes, MIB};
use std::sync::Mutex;

/// Left free for page tables, the driver's own records and the rest of the program.
const MARGIN: usize = 16 * MIB;

struct Budget {
    charged: usize,
    /// Charged but not yet touched, so the kernel's counts do not show it.
    arriving: usize,
}

static BUDGET: Mutex<Budget> = Mutex::new(Budget { charged: 0, arriving: 0 });

/// Bytes counted against the budget until drop.
pub struct Charge {
    bytes: usize,
    arriving: usize,
}

impl Charge {
    /// Counts `bytes`, of which `new` are not in memory yet.
    pub fn new(bytes: usize, new: usize) -> Result<Self> {
        let mut budget = BUDGET.lock().unpoisoned();
        let others = budget.arriving;
        (budget.charged, budget.arriving) = (budget.charged + bytes, others + new);
        drop(budget);
        let charge = Self { bytes, arriving: new };
        if new > 0 {
            check_headroom(new, others)?;
        }
        Ok(charge)
    }

    /// Splits off `bytes` that are now in memory.
    pub fn settle(&mut self, bytes: usize) -> Self {
        let arrived = bytes.min(self.arriving);
        BUDGET.lock().unpoisoned().arriving -= arrived;
        (self.bytes, self.arriving) = (self.bytes - bytes, self.arriving - arrived);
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

/// The most that could be charged at this moment.
pub fn limit() -> usize {
    let free = headroom::measure().free.saturating_sub(MARGIN);
    let budget = BUDGET.lock().unpoisoned();
    free.saturating_add(budget.charged - budget.arriving)
}

/// Whether `bytes` would fit if we gave back all that we hold.
pub fn could_ever_fit(bytes: usize) -> bool {
    bytes <= limit()
}
