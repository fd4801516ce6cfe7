//! What a caller asks of memory.

use super::Backing;
use crate::base::error::{Result, ensure};
use crate::base::options;
use crate::driver::{self, Device, Driver};
use crate::os::numa::{self, Site};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Numa {
    #[default]
    NearGpu,
    /// This node, or another when it is full.
    Near(i32),
    Only(i32),
    Anywhere,
}

/// Which huge pages memory must have. Where it cannot have them, the request fails as out of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HugePages {
    /// Transparent ones, as far as the system gives them.
    #[default]
    Prefer,
    /// Reserved ones if there are enough, and else transparent ones.
    Require,
    /// Transparent ones.
    RequireTransparent,
    /// Those that `vm.nr_hugepages` reserves.
    RequireReserved,
    /// None.
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemorySpec {
    /// `None` lets us choose.
    pub backing: Option<Backing>,
    /// `None` means the GPU that is current when memory is pinned.
    pub gpu: Option<Device>,
    pub numa: Numa,
    pub huge_pages: HugePages,
    pub write_combined: bool,
    /// It has to answer every CUDA call as `cudaHostAlloc`'s memory does, which mapped memory does not.
    pub device_map: bool,
    pub allow_pageable: bool,
    /// Where a limit would refuse it, [`Self::past_limits`] stands in.
    pub pageable_at_limit: bool,
    /// The process's limit does not count it.
    pub unlimited: bool,
    pub require_cuda: bool,
    pub shareable: bool,
    /// Forked children can read it.
    pub inherit: bool,
    pub transport: bool,
}

impl MemorySpec {
    /// Refuses what no machine could do.
    pub fn check(&self) -> Result<()> {
        ensure!(self.gpu.is_none_or(|gpu| gpu >= 0), InvalidArgument, "gpu is negative; ordinals start at 0");
        ensure!(
            !self.pageable_at_limit || !(self.shareable || self.transport),
            InvalidArgument,
            "PINNED_PAGEABLE_AT_LIMIT would give blocks that other processes and transports cannot reach; drop it"
        );
        if let Some(wish) = self.needs_own_mapping() {
            ensure!(
                !self.write_combined && !matches!(self.backing, Some(Backing::Mapped | Backing::HostAlloc)),
                InvalidArgument,
                "{wish} does not apply to mapped, host-alloc or write-combined memory, whose pages the driver makes; \
                 use PINNED_BACKING_REGISTERED or PINNED_BACKING_AUTO"
            );
        }
        let Some(backing) = self.backing else { return Ok(()) };
        let name = backing.name();
        ensure!(
            !self.write_combined || backing == Backing::HostAlloc,
            InvalidArgument,
            "{name} memory cannot be PINNED_WRITE_COMBINED; use PINNED_BACKING_HOST_ALLOC or PINNED_BACKING_AUTO"
        );
        ensure!(
            !self.require_cuda || backing.needs_cuda(),
            InvalidArgument,
            "PINNED_REQUIRE_CUDA contradicts the {name} backing; drop one of them"
        );
        Ok(())
    }

    /// The memory that `PINNED_PAGEABLE_AT_LIMIT` gives.
    pub fn past_limits() -> Self {
        Self { backing: Some(Backing::Pageable), unlimited: true, ..Self::default() }
    }

    /// Makes it pageable if `PINNED_BACKING` turns pinning off, and nothing that it asks for needs CUDA.
    pub fn unless_pinning_is_off(self) -> Result<Self> {
        let allows = self.backing.is_none() && !self.require_cuda && !self.device_map && !self.write_combined;
        let off = options::get()?.backing == Some(Backing::Pageable);
        Ok(if allows && off { Self { backing: Some(Backing::Pageable), ..self } } else { self })
    }

    /// Names a wish that only a region which is one mapping of our own can meet.
    pub fn needs_own_mapping(&self) -> Option<&'static str> {
        let wishes = [
            (self.shareable, "PINNED_SHAREABLE"),
            (self.transport, "PINNED_TRANSPORT"),
            (self.huge_pages != HugePages::Prefer, "huge_pages"),
        ];
        wishes.into_iter().find_map(|(made, name)| made.then_some(name))
    }

    /// The driver that pins this memory, or `None` if the OS has to. It refuses a GPU or a node that is not there.
    pub fn driver(&self) -> Result<Option<&'static Driver>> {
        if let Numa::Only(node) = self.numa {
            let nodes = numa::nodes();
            ensure!(
                nodes.contains(&node),
                InvalidArgument,
                "there is no NUMA node {node} with memory; use one of {nodes:?}"
            );
        }
        let by_variable = options::get()?.require_cuda;
        let required = |why| driver::get().map(Some).map_err(|error| error.advise(why));
        let driver = match self.backing {
            Some(backing) if !backing.needs_cuda() => None,
            _ if self.require_cuda => required("drop PINNED_REQUIRE_CUDA to get OS-locked memory")?,
            Some(_) if !self.allow_pageable => required("PINNED_BACKING_AUTO gives OS-locked memory")?,
            _ if by_variable => required("unset PINNED_REQUIRE_CUDA to get OS-locked memory")?,
            _ => driver::if_present()?,
        };
        if let (Some(driver), Some(gpu)) = (driver, self.gpu) {
            let count = driver.devices().len();
            ensure!(driver.devices().contains(&gpu), InvalidArgument, "there is no GPU {gpu}; the driver sees {count}");
        }
        Ok(driver)
    }

    /// The driver, for work that the OS cannot stand in for. `need` says so, if there is no GPU.
    pub fn real_driver(&self, need: &str) -> Result<&'static Driver> {
        self.check()?;
        let driver = driver::get().map_err(|error| error.advise(need))?;
        self.driver().map(|_| driver)
    }

    pub fn device(&self, driver: &Driver) -> Device {
        self.gpu.unwrap_or_else(|| driver.default_device())
    }

    /// Where its pages go at this moment, if there is a choice and a wish.
    pub fn site(&self, driver: Option<&Driver>) -> Result<Option<Site>> {
        let node = match (self.numa, driver) {
            _ if numa::nodes().len() < 2 => None,
            (Numa::Near(node) | Numa::Only(node), _) => Some(node),
            (Numa::NearGpu, Some(driver)) => driver.nodes()?[self.device(driver) as usize],
            _ => None,
        };
        Ok(node.map(|node| Site { node, strict: matches!(self.numa, Numa::Only(_)) }))
    }

    /// Names the node of this thread's GPU, where threads with other GPUs would get another.
    pub fn for_this_thread(self) -> Result<Self> {
        if self.numa != Numa::NearGpu || self.gpu.is_some() || numa::nodes().len() < 2 {
            return Ok(self);
        }
        let Some(driver) = self.driver()? else { return Ok(self) };
        let nodes = driver.nodes()?;
        if nodes.iter().all(|node| *node == nodes[0]) {
            return Ok(self);
        }
        Ok(Self { numa: nodes[self.device(driver) as usize].map_or(Numa::Anywhere, Numa::Near), ..self })
    }
}
