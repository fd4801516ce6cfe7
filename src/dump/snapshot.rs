//! A copy of the bookkeeping that keeps no pool, memory or file alive.

use crate::base::bookkeeping;
use crate::base::error::Result;
use crate::base::stats::Stats;
use crate::device;
use crate::driver::Device;
use crate::os::numa;
use crate::pool::Config;
use crate::pool::layout::Layout;
use crate::process::{pools, registrations};
use crate::region::RegionInfo;
use std::time::SystemTime;

/// What the lists of a snapshot take for each block or free range, at their peak.
const BYTES_PER_EXTENT: usize = 256;

pub struct Snapshot {
    pub time: SystemTime,
    /// The sum of the very pools and registrations below, and of the deferred.
    pub stats: Stats,
    pub pools: Vec<PoolSnapshot>,
    pub registrations: Vec<RegionInfo>,
    pub devices: Vec<(Device, Stats)>,
}

pub struct PoolSnapshot {
    /// The address by which messages name a pool that has no name.
    pub id: usize,
    pub config: Config,
    pub layout: Layout,
}

impl Snapshot {
    pub fn take() -> Result<Self> {
        let time = SystemTime::now();
        bookkeeping::check_list(pools::extent_count(), BYTES_PER_EXTENT)?;
        let (mut registrations, registered) = registrations::list();
        registrations.iter_mut().for_each(detach);
        let (stats, pools) = pools::add_up(registered, |pool| {
            let mut layout = pool.layout();
            layout.regions.iter_mut().for_each(|(info, _)| detach(info));
            (layout.stats, PoolSnapshot { id: std::ptr::from_ref(pool).addr(), config: pool.config().clone(), layout })
        })?;
        let devices = device::gpus().into_iter().map(|gpu| Ok((gpu, device::stats(gpu)?))).collect::<Result<_>>()?;
        Ok(Self { time, stats, pools, registrations, devices })
    }
}

/// Makes `info` need nothing more of the memory that they describe.
fn detach(info: &mut RegionInfo) {
    info.numa_node = info.numa_node.or_else(|| numa::node_of(info.range.start));
    info.file = None;
}
