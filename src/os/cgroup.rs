//! The memory cgroups above this process, in both versions.

use super::procfs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// The names that one cgroup version uses.
struct Names {
    limits: &'static [&'static str],
    usage: &'static str,
    /// Shared memory is in neither list, although `file` and `cache` include it.
    page_cache: [&'static str; 2],
    /// Version 1 does not tell how much of the kernel's memory is reclaimable.
    slab: Option<&'static str>,
}

const V1: Names = Names {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    page_cache: ["total_active_file", "total_inactive_file"],
    slab: None,
};

const V2: Names = Names {
    // Above `memory.high` the kernel throttles the process until it has reclaimed enough, and pinned memory never is.
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    page_cache: ["active_file", "inactive_file"],
    slab: Some("slab_reclaimable"),
};

pub struct Cgroup {
    pub folder: PathBuf,
    names: &'static Names,
}

#[derive(Default)]
pub struct Usage {
    /// The bytes that the kernel cannot reclaim.
    pub used: usize,
    pub page_cache: usize,
}

impl Cgroup {
    /// `usize::MAX` if there is none.
    pub fn limit(&self) -> io::Result<usize> {
        let mut lowest = usize::MAX;
        for name in self.names.limits {
            lowest = lowest.min(self.number(name)?.unwrap_or(usize::MAX));
        }
        Ok(lowest)
    }

    pub fn usage(&self) -> io::Result<Usage> {
        let stat = procfs::read(self.folder.join("memory.stat"))?;
        let bytes = |name| procfs::field(&stat, name).unwrap_or(0);
        let [active, inactive] = self.names.page_cache.map(bytes);
        let page_cache = active.saturating_add(inactive);
        let reclaimable = page_cache.saturating_add(self.names.slab.map_or(0, bytes));
        let charged = self.number(self.names.usage)?.unwrap_or(0);
        Ok(Usage { used: charged.saturating_sub(reclaimable), page_cache })
    }

    fn number(&self, name: &str) -> io::Result<Option<usize>> {
        Ok(procfs::read(self.folder.join(name))?.trim().parse().ok())
    }
}

/// Our memory cgroups and all their visible ancestors.
pub fn ours() -> io::Result<&'static [Cgroup]> {
    static OURS: OnceLock<Vec<Cgroup>> = OnceLock::new();
    let read = || Ok(find(&procfs::read("/proc/self/mountinfo")?, &procfs::read("/proc/self/cgroup")?));
    Ok(procfs::cached(&OURS, read)?)
}

pub(super) fn find(mountinfo: &str, membership: &str) -> Vec<Cgroup> {
    let has_memory = |list: &str| list.split(',').any(|item| item == "memory");
    let cgroups = |line: &str| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let (root, point) = (mount.split(' ').nth(3)?, Path::new(mount.split(' ').nth(4)?));
        let unified = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => true,
            ["cgroup", _, options, ..] if has_memory(options) => false,
            _ => return None,
        };
        let ours = membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            (if unified { controllers.is_empty() } else { has_memory(controllers) }).then_some(path)
        })?;
        // A container may mount only its own cgroup, under a path that the membership file does not show.
        let leaf = point.join(Path::new(ours).strip_prefix(root).unwrap_or(Path::new("")));
        let visible = leaf.ancestors().take_while(|folder| folder.starts_with(point));
        let names = if unified { &V2 } else { &V1 };
        Some(visible.map(|folder| Cgroup { folder: folder.to_owned(), names }).collect::<Vec<_>>())
    };
    mountinfo.lines().filter_map(cgroups).flatten().collect()
}
