//! How much more memory this process can use before the kernel kills it.

use super::cgroup::{self, Cgroup};
use super::claims::{self, Claims};
use super::numa;
use super::parsers::Meminfo;
use super::procfs::{self, MEMINFO};
use std::path::{Path, PathBuf};
use std::{fmt, io};

/// Something that limits the memory of this process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    Machine,
    /// The NUMA nodes that this thread is bound to. There is at least one.
    Nodes(Vec<i32>),
    Cgroup(PathBuf),
}

/// The memory that is left in one scope, in bytes.
#[derive(Clone, Debug)]
pub struct Headroom {
    pub scope: Scope,
    /// Memory that is free now, or can be reclaimed.
    pub free: usize,
    /// An upper bound on the page cache in `free`.
    pub page_cache: usize,
    /// Memory that other processes have claimed, and that `free` still includes.
    pub others: Claims,
}

impl Scope {
    /// Returns the file on which the processes in this scope publish their claims.
    pub fn claims_file(&self) -> PathBuf {
        match self {
            Self::Machine => MEMINFO.into(),
            Self::Nodes(nodes) => numa::meminfo_path(nodes[0]),
            Self::Cgroup(folder) => folder.clone(),
        }
    }

    /// Returns whether the kernel's counts for this scope omit memory that was made with `cuMemCreate`.
    pub fn misses_mapped(&self) -> bool {
        matches!(self, Self::Cgroup(_))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Machine => write!(out, "the machine"),
            Self::Nodes(nodes) => match nodes[..] {
                [node] => write!(out, "NUMA node {node}, to which the process is bound,"),
                _ => write!(out, "the set of NUMA nodes {nodes:?}, to which the process is bound,"),
            },
            Self::Cgroup(folder) => write!(out, "the cgroup {}", folder.display()),
        }
    }
}

/// Returns the headroom of the machine, followed by that of each other scope that has a limit and can be read.
///
/// Claims are read before the kernel's counts, so memory that is faulted in meanwhile is counted twice, not missed.
pub fn measure() -> Vec<Headroom> {
    let others = claims::of_others(Path::new(MEMINFO));
    let meminfo = procfs::meminfo().unwrap_or_default();
    let mut all = measure_in(&meminfo, others, cgroup::of_this_process().unwrap_or_default());
    all.extend(numa::bound_nodes().and_then(of_nodes));
    all
}

/// Returns the headroom of the scope that has the least memory free.
pub fn tightest() -> Headroom {
    measure().into_iter().min_by_key(|headroom| headroom.free).expect("the machine is always measured")
}

fn measure_in(meminfo: &Meminfo, others: Claims, cgroups: &[Cgroup]) -> Vec<Headroom> {
    let total = meminfo.total.unwrap_or_else(installed);
    let free = meminfo.available.unwrap_or(total);
    let mut all = vec![Headroom { scope: Scope::Machine, free, page_cache: free, others }];
    all.extend(cgroups.iter().filter_map(|cgroup| of_cgroup(cgroup, total)));
    all
}

fn of_cgroup(cgroup: &Cgroup, machine_total: usize) -> Option<Headroom> {
    let limit = cgroup.limit().ok().filter(|&limit| limit < machine_total)?;
    let others = claims::of_others(cgroup.folder());
    let usage = cgroup.usage().unwrap_or_default();
    let (scope, free) = (Scope::Cgroup(cgroup.folder().into()), limit.saturating_sub(usage.used));
    Some(Headroom { scope, free, page_cache: usage.page_cache, others })
}

fn of_nodes(nodes: Vec<i32>) -> Option<Headroom> {
    let scope = Scope::Nodes(nodes.clone());
    let mut headroom = Headroom { others: claims::of_others(&scope.claims_file()), scope, free: 0, page_cache: 0 };
    for node in nodes {
        let memory = numa::memory_of(node)?;
        headroom.free += memory.free;
        headroom.page_cache += memory.page_cache;
    }
    Some(headroom)
}

/// Returns the machine's memory, or the lowest limit of a cgroup if that is less.
pub fn total() -> io::Result<usize> {
    total_in(&procfs::meminfo()?, cgroup::of_this_process()?)
}

fn total_in(meminfo: &Meminfo, cgroups: &[Cgroup]) -> io::Result<usize> {
    let mut total = meminfo.total.unwrap_or_else(installed);
    for cgroup in cgroups {
        total = total.min(cgroup.limit()?);
    }
    Ok(total)
}

/// Returns the machine's memory, or `usize::MAX` if that is not known. It needs no descriptor.
pub fn installed() -> usize {
    // SAFETY: zeroes make a valid struct.
    let mut info: libc::sysinfo = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to a live struct.
    match unsafe { libc::sysinfo(&mut info) } {
        0 => info.totalram as usize * info.mem_unit as usize,
        _ => usize::MAX,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Measures a made-up machine that mounts v1 at `one` (from `/box` down) and v2 at `two`.
    fn headroom(files: &[(&str, &str)]) -> (usize, usize, Option<String>) {
        let top = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = top.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let at = top.path().display();
        let mounts = format!(
            "1 0 0:1 / {at}/cpu rw - cgroup cgroup rw,cpu\n2 0 0:2 /box {at}/one rw shared:1 - cgroup cgroup rw,memory\n\
             3 0 0:3 / {at}/two rw - cgroup2 cgroup2 rw"
        );
        let cgroups = cgroup::find(&mounts, "3:cpu:/x\n2:memory:/box/job\n0::/pod/job");
        let meminfo =
            crate::os::parsers::meminfo("MemTotal:       1000 kB\nMemFree:   10 kB\nMemAvailable:    800 kB\n");
        let tightest = measure_in(&meminfo, Claims::default(), &cgroups).into_iter().min_by_key(|it| it.free).unwrap();
        let name = match tightest.scope {
            Scope::Cgroup(folder) => Some(folder.strip_prefix(top.path()).unwrap().display().to_string()),
            _ => None,
        };
        (tightest.free, total_in(&meminfo, &cgroups).unwrap(), name)
    }

    #[test]
    fn without_a_limit_the_machine_decides() {
        let unlimited = [("two/pod/job/memory.max", "max\n"), ("one/job/memory.limit_in_bytes", "9223372036854771712")];
        assert_eq!(headroom(&unlimited), (800 * 1024, 1000 * 1024, None));
    }

    #[test]
    fn the_page_cache_counts_as_free_in_both_versions() {
        let v1 = [
            ("one/job/memory.limit_in_bytes", "5000\n"),
            ("one/job/memory.usage_in_bytes", "4000\n"),
            ("one/job/memory.stat", "active_file 1\ntotal_active_file 500\ntotal_inactive_file 700\n"),
        ];
        let v2 = [
            ("two/pod/job/memory.max", "6000\n"),
            ("two/pod/job/memory.current", "5900\n"),
            ("two/pod/job/memory.stat", "file 9000\ninactive_file 300\nactive_file 200\n"),
        ];
        assert_eq!(headroom(&v1), (2200, 5000, Some("one/job".into())));
        assert_eq!(headroom(&v2), (600, 6000, Some("two/pod/job".into())));
        assert_eq!(headroom(&[v1, v2].concat()), (600, 5000, Some("two/pod/job".into())));
    }

    #[test]
    fn absurd_counts_of_the_page_cache_do_not_overflow() {
        let stat = "active_file 8192\ninactive_file 18446744073709547520\n";
        let files = [("two/memory.max", "9000"), ("two/memory.current", "8500"), ("two/memory.stat", stat)];
        assert_eq!(headroom(&files), (9000, 9000, Some("two".into())));
    }

    #[test]
    fn reclaimable_slab_counts_as_free_and_shared_memory_does_not() {
        let stat = "file 5000\nshmem 4900\ninactive_anon 4900\ninactive_file 100\nslab_reclaimable 700\nslab 900\n";
        let files = [("two/memory.max", "9000"), ("two/memory.current", "8000"), ("two/memory.stat", stat)];
        assert_eq!(headroom(&files), (1800, 9000, Some("two".into())));
    }

    #[test]
    fn the_lower_of_the_two_limits_binds() {
        for (max, high) in [("max", "5000"), ("9000", "5000"), ("5000", "max"), ("5000", "9000")] {
            let files = [("two/memory.max", max), ("two/memory.high", high), ("two/memory.current", "1000")];
            assert_eq!(headroom(&files), (4000, 5000, Some("two".into())));
        }
    }

    #[test]
    fn without_meminfo_the_machine_has_no_more_than_is_installed() {
        assert!(installed() < usize::MAX);
        assert_eq!(measure_in(&Meminfo::default(), Claims::default(), &[])[0].free, installed());
    }

    #[test]
    fn a_full_parent_limits_a_child_that_has_room() {
        let nested =
            [("two/pod/job/memory.max", "9000"), ("two/pod/memory.max", "20000"), ("two/pod/memory.current", "19900")];
        assert_eq!(headroom(&nested), (100, 9000, Some("two/pod".into())));
    }
}
