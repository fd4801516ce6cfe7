//! Examines the machine. The field names are those of `--json`, which `docs/troubleshooting.md` lists.

use super::variables::Variable;
use crate::kinds::{self, BACKINGS};
use pinned::internal::{self, KIB, Scope};
use pinned::{Backing, Buffer, HugePages, Memory, Pool};
use serde::Serialize;

#[derive(Serialize)]
pub struct Machine {
    pub library: &'static str,
    pub linux: String,
    pub cpus: usize,
    pub driver: Driver,
    pub gpus: Vec<Gpu>,
    /// The memory that `pinned_alloc` returns.
    pub default: Trial,
    pub backings: Vec<Trial>,
    pub numa_nodes: Vec<Trial>,
    pub huge_pages: Vec<Huge>,
    pub limits: Limits,
    pub variables: Vec<Variable>,
}

#[derive(Default, Serialize)]
pub struct Driver {
    pub error: Option<String>,
    pub cuda_error: Option<i32>,
    pub cuda_version: Option<String>,
    pub batch_copies: bool,
}

#[derive(Serialize)]
pub struct Gpu {
    pub ordinal: i32,
    pub name: String,
    pub pci_bus_id: String,
    pub numa_node: Option<i32>,
}

/// The result of allocating one kind of memory.
#[derive(Serialize)]
pub struct Trial {
    pub name: String,
    pub backing: Option<&'static str>,
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct Huge {
    #[serde(flatten)]
    pub trial: Trial,
    pub page_size: usize,
    /// Known only for reserved huge pages.
    pub free_bytes: Option<usize>,
}

#[derive(Serialize)]
pub struct Limits {
    pub total_bytes: usize,
    pub free_bytes: usize,
    /// The cgroup that sets `free_bytes`, if the machine does not.
    pub cgroup: Option<String>,
    /// The NUMA nodes that set `free_bytes`, if the process is bound to them.
    pub bound_nodes: Option<Vec<i32>>,
    /// False with `PINNED_HEADROOM=0`.
    pub headroom_checked: bool,
    /// What the library would pin now, with `PINNED_LIMIT` taken into account.
    pub room_bytes: usize,
    pub memlock_bytes: Option<usize>,
    pub memlock_binds: bool,
    pub largest_registration_bytes: usize,
}

impl Machine {
    pub fn examine(variables: Vec<Variable>, gpu: Option<usize>) -> Self {
        let (memory, (major, minor)) = (kinds::near(gpu), internal::kernel_version());
        let (driver, gpus) = driver();
        let on_node = |&node: &i32| Trial::new(node, memory.numa_node(node as usize));
        let huge = |name, kind, page_size, free_bytes| {
            // The backing is pageable, so that a GPU failure is not reported as a lack of huge pages.
            Huge { trial: Trial::new(name, memory.backing(Backing::Pageable).huge_pages(kind)), page_size, free_bytes }
        };
        Self {
            library: internal::VERSION,
            linux: format!("{major}.{minor}"),
            cpus: internal::cpus(),
            driver,
            gpus,
            default: Trial::of_pinned_alloc(memory),
            backings: BACKINGS
                .map(|backing| Trial::new(internal::backing_word(backing), memory.backing(backing)))
                .into(),
            numa_nodes: internal::numa_nodes().iter().map(on_node).collect(),
            huge_pages: vec![
                huge("transparent", HugePages::RequireTransparent, internal::transparent_size(), None),
                huge(
                    "reserved",
                    HugePages::RequireReserved,
                    internal::reserved_size(),
                    Some(internal::reserved_free()),
                ),
            ],
            limits: Limits::read(),
            variables,
        }
    }
}

fn driver() -> (Driver, Vec<Gpu>) {
    let driver = match internal::driver() {
        Ok(driver) => driver,
        Err(error) => {
            let cuda_error = Some(error.cuda_code()).filter(|&code| code != 0);
            return (Driver { error: Some(error.to_string()), cuda_error, ..Driver::default() }, Vec::new());
        }
    };
    let gpu = |ordinal| {
        let numa_node = driver.nodes().ok().and_then(|nodes| nodes[ordinal as usize]);
        Gpu { ordinal, name: driver.name(ordinal), pci_bus_id: driver.bus_id(ordinal), numa_node }
    };
    let cuda_version = driver.version().map(|(major, minor)| format!("{major}.{minor}"));
    let about = Driver { cuda_version, batch_copies: driver.capabilities().has_batch_copies(), ..Driver::default() };
    (about, driver.devices().map(gpu).collect())
}

impl Trial {
    /// Allocates a block from a new pool, writes to it, and frees both.
    fn new(name: impl ToString, memory: Memory) -> Self {
        let attempt =
            || Buffer::<u8>::zeroed_in(4 * KIB, &Pool::builder().name("trial").memory(memory).build()?)?.backing();
        Self::from_outcome(name.to_string(), attempt())
    }

    /// Allocates without a pool, since a pool has a different default backing.
    fn of_pinned_alloc(memory: Memory) -> Self {
        let outcome = Buffer::<u8>::zeroed_in(4 * KIB, &memory).and_then(|buffer| buffer.backing());
        // What the default pool keeps would be missing from the other trials and from the reported room.
        _ = pinned::trim(0);
        Self::from_outcome("default".into(), outcome)
    }

    fn from_outcome(name: String, outcome: pinned::Result<Option<Backing>>) -> Self {
        match outcome {
            Ok(backing) => Self { name, backing: backing.map(internal::backing_word), error: None },
            Err(error) => Self { name, backing: None, error: Some(kinds::cause(&error)) },
        }
    }
}

impl Limits {
    fn read() -> Self {
        let headroom = internal::headroom();
        let (cgroup, bound_nodes) = match headroom.scope {
            Scope::Machine => (None, None),
            Scope::Cgroup(folder) => (Some(folder.display().to_string()), None),
            Scope::Nodes(nodes) => (None, Some(nodes)),
        };
        Self {
            total_bytes: internal::total_memory().unwrap_or_else(|_| internal::installed_memory()),
            free_bytes: headroom.free,
            cgroup,
            bound_nodes,
            headroom_checked: internal::checks_headroom(),
            room_bytes: internal::room(),
            memlock_bytes: Some(internal::lock_limit()).filter(|&limit| limit != usize::MAX),
            memlock_binds: internal::lock_limit_binds(),
            largest_registration_bytes: internal::largest_registration().bytes,
        }
    }
}
