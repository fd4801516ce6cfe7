//! The properties that a caller asks of memory, and their validation.

use crate::base::backing::Backing;
use crate::base::error::{Result, ensure, error};
use crate::base::options;
use crate::driver::{self, Context, Device, Driver};
use crate::os::numa::{self, NodePolicy};

/// The NUMA node on which to allocate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Numa {
    #[default]
    NearGpu,
    /// This node, or another when it is full.
    Near(i32),
    Only(i32),
    Anywhere,
}

/// Which huge pages to use. If required ones are not available, the request fails as out of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HugePages {
    /// Transparent ones, as far as the system has them.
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

/// The properties that a caller asks of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemorySpec {
    /// `None` lets the library choose.
    pub backing: Option<Backing>,
    /// `None` means the GPU that is current when memory is pinned.
    pub gpu: Option<Device>,
    /// The thread's current context pins it, and not a primary context that the library retains.
    pub current_context: bool,
    pub numa: Numa,
    pub huge_pages: HugePages,
    pub write_combined: bool,
    /// Every CUDA call must treat it like `cudaHostAlloc`'s memory. That rules mapped memory out.
    pub device_map: bool,
    /// If pinning fails, pageable memory is returned instead.
    pub allow_pageable: bool,
    /// If a limit refuses the request, memory of [`Self::past_limits`] is returned instead.
    pub pageable_at_limit: bool,
    /// The process's limit does not count it.
    pub unlimited: bool,
    pub require_cuda: bool,
    /// Other processes can map it from a descriptor.
    pub shareable: bool,
    /// Forked children can read it.
    pub inherit: bool,
    /// A transport, such as RDMA, registers its regions too.
    pub transport: bool,
}

impl MemorySpec {
    /// Rejects combinations that no machine could satisfy.
    pub fn check(&self) -> Result<()> {
        ensure!(self.gpu.is_none_or(|gpu| gpu >= 0), InvalidArgument, "gpu is negative; ordinals start at 0");
        ensure!(
            !self.current_context || (self.gpu.is_none() && self.backing.is_none_or(Backing::needs_cuda)),
            InvalidArgument,
            "PINNED_CURRENT_CONTEXT contradicts PINNED_GPU_ORDINAL, and a backing that CUDA does not pin; drop one"
        );
        ensure!(
            !self.pageable_at_limit || !(self.shareable || self.transport),
            InvalidArgument,
            "PINNED_PAGEABLE_AT_LIMIT would give blocks that other processes and transports cannot reach; drop it"
        );
        if let Some(option) = self.needs_own_mapping() {
            ensure!(
                !self.write_combined && !matches!(self.backing, Some(Backing::Mapped | Backing::HostAlloc)),
                InvalidArgument,
                "{option} does not apply to mapped, host-alloc or write-combined memory, whose pages the driver makes; \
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

    /// Returns the spec of the memory that `PINNED_PAGEABLE_AT_LIMIT` falls back to.
    pub fn past_limits() -> Self {
        Self { backing: Some(Backing::Pageable), unlimited: true, ..Self::default() }
    }

    /// Switches to pageable memory if `PINNED_BACKING` turns pinning off and nothing in the spec needs CUDA.
    pub fn unless_pinning_is_off(self) -> Result<Self> {
        let allows = self.backing.is_none() && !self.require_cuda && !self.device_map && !self.write_combined;
        let off = options::get()?.backing == Some(Backing::Pageable);
        Ok(if allows && off { Self { backing: Some(Backing::Pageable), ..self } } else { self })
    }

    /// Returns the name of an option, if one is set, that needs each region to be a separate `mmap`.
    pub fn needs_own_mapping(&self) -> Option<&'static str> {
        if self.shareable {
            Some("PINNED_SHAREABLE")
        } else if self.transport {
            Some("PINNED_TRANSPORT")
        } else if self.current_context {
            Some("PINNED_CURRENT_CONTEXT")
        } else if self.huge_pages != HugePages::Prefer {
            Some("huge_pages")
        } else {
            None
        }
    }

    /// Returns the driver that pins this memory, or `None` if the OS does. Fails if the GPU or the node does not exist.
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

    /// Returns the driver, for work that is impossible without one. If there is none, `need` ends the error message.
    pub fn real_driver(&self, need: &str) -> Result<&'static Driver> {
        self.check()?;
        let driver = driver::get().map_err(|error| error.advise(need))?;
        self.driver().map(|_| driver)
    }

    /// Returns the GPU that was named, or else the driver's default for this thread.
    pub fn device(&self, driver: &Driver) -> Device {
        self.gpu.unwrap_or_else(|| driver.default_device())
    }

    /// Returns the context in which this thread pins the memory.
    pub fn context(&self, driver: &'static Driver) -> Result<Context> {
        if !self.current_context {
            return driver.primary(self.device(driver));
        }
        let current = driver.current_full_context()?;
        current.ok_or_else(|| {
            error!(InvalidArgument, "PINNED_CURRENT_CONTEXT is set, but this thread has no live context")
        })
    }

    /// Returns the node on which this thread should allocate, or `None` if there is only one or any will do.
    pub fn node_policy(&self, driver: Option<&Driver>) -> Result<Option<NodePolicy>> {
        let node = match (self.numa, driver) {
            _ if numa::nodes().len() < 2 => None,
            (Numa::Near(node) | Numa::Only(node), _) => Some(node),
            (Numa::NearGpu, Some(driver)) => driver.nodes()?[self.device(driver) as usize],
            _ => None,
        };
        Ok(node.map(|node| NodePolicy { node, strict: matches!(self.numa, Numa::Only(_)) }))
    }

    /// Replaces [`Numa::NearGpu`] with the node of this thread's GPU, if the GPUs are on different nodes.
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
