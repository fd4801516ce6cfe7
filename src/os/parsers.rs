//! Parsers for the text of `/proc`, `/sys` and the cgroups. They open no file, and accept any input without a panic.

#![forbid(unsafe_code)]

use crate::base::units::KIB;
use std::ffi::OsStr;
use std::io::BufRead;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The highest number that Linux can give a CPU or a NUMA node.
pub const MAX_ID: i32 = 8191;

/// Parses a file that holds one number. Returns `None` for anything else, such as a cgroup's `max`.
pub fn number(text: &str) -> Option<usize> {
    text.trim().parse().ok()
}

/// Returns the number on the line that starts with `name` and a space.
pub fn field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok())
}

/// Like [`field`], for a number of KiB. Returns bytes.
fn kib_field(text: &str, name: &str) -> Option<usize> {
    field(text, name).map(|kib| kib.saturating_mul(KIB))
}

/// Parses a list of CPUs or nodes, such as `0-3,8`. The result ascends, and has no number above [`MAX_ID`].
pub fn id_list(text: &str) -> Vec<i32> {
    let mut ids = Vec::new();
    for item in text.trim().split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        if let (Ok(first), Ok(last)) = (first.parse::<i32>(), last.parse::<i32>()) {
            let lowest_new = ids.last().map_or(0, |id| id + 1);
            ids.extend(first.max(lowest_new)..=last.min(MAX_ID));
        }
    }
    ids
}

/// Parses a release such as `6.11.0-19-generic` into its major and minor version. A missing part is 0.
pub fn kernel_version(release: &str) -> (u32, u32) {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// Parses `transparent_hugepage/hpage_pmd_size`. The result is a power of two.
pub fn huge_page_size(text: &str) -> Option<usize> {
    number(text).filter(|size| size.is_power_of_two())
}

/// Parses `transparent_hugepage/enabled`, in which the selected mode is in brackets.
pub fn transparent_huge_pages_allowed(text: &str) -> bool {
    !text.contains("[never]")
}

/// The fields of `/proc/meminfo` that the library uses. Sizes are in bytes.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Meminfo {
    pub total: Option<usize>,
    pub available: Option<usize>,
    /// The default size of reserved (hugetlb) pages. It is a power of two.
    pub huge_page_size: Option<usize>,
    /// The number of those pages that are neither in use nor promised to a mapping.
    pub free_huge_pages: usize,
}

pub fn meminfo(text: &str) -> Meminfo {
    let pages = |name| field(text, name).unwrap_or(0);
    Meminfo {
        total: kib_field(text, "MemTotal:"),
        available: kib_field(text, "MemAvailable:"),
        huge_page_size: kib_field(text, "Hugepagesize:").filter(|size| size.is_power_of_two()),
        free_huge_pages: pages("HugePages_Free:").saturating_sub(pages("HugePages_Rsvd:")),
    }
}

/// The memory of one NUMA node, in bytes.
#[derive(Debug, PartialEq, Eq)]
pub struct NodeMemory {
    /// Memory that is free, or can be reclaimed.
    pub free: usize,
    /// The part of `free` that is page cache.
    pub page_cache: usize,
}

/// Parses a node's `meminfo`.
pub fn node_meminfo(text: &str, node: i32) -> Option<NodeMemory> {
    let bytes = |name| kib_field(text, &format!("Node {node} {name}:"));
    let page_cache = bytes("Active(file)").unwrap_or(0).saturating_add(bytes("Inactive(file)").unwrap_or(0));
    let reclaimable = page_cache.saturating_add(bytes("SReclaimable").unwrap_or(0));
    Some(NodeMemory { free: bytes("MemFree")?.saturating_add(reclaimable), page_cache })
}

/// Returns the NUMA nodes of the cpuset, from `/proc/self/status`.
pub fn allowed_nodes(status: &str) -> Vec<i32> {
    id_list(status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:")).unwrap_or_default())
}

/// Returns the NUMA nodes that have pages of the mapping at `start`, from `/proc/self/numa_maps`. Reads no further than
/// that mapping's line.
pub fn nodes_of_mapping(numa_maps: impl BufRead, start: usize) -> Option<Vec<i32>> {
    let prefix = format!("{start:08x} ");
    let line = numa_maps.split(b'\n').map_while(Result::ok).find(|line| line.starts_with(prefix.as_bytes()))?;
    let node = |field: &str| field.strip_prefix('N')?.split_once('=')?.0.parse().ok();
    Some(String::from_utf8_lossy(&line).split(' ').filter_map(node).collect())
}

/// A virtual memory area: one line of `/proc/self/maps`.
#[derive(Debug, PartialEq, Eq)]
pub struct Vma {
    pub range: Range<usize>,
    pub readable: bool,
    pub writable: bool,
    pub shared: bool,
    /// The device of its file system, in the form of `st_dev`.
    pub device: u64,
    /// The kernel appends ` (deleted)` to the path of a file that has no name.
    pub path: Option<PathBuf>,
    /// Known from Linux 6.11 on. It exceeds the base page size only for reserved huge pages and DAX devices.
    pub page_size: Option<usize>,
}

/// Returns the areas of `/proc/self/maps` that overlap `range`, or `None` if reading fails. Reads no further than the
/// first area past the range.
pub fn maps(maps: impl BufRead, range: &Range<usize>) -> Option<Vec<Vma>> {
    let mut found = Vec::new();
    for line in maps.split(b'\n') {
        match maps_line(&line.ok()?) {
            Some(vma) if vma.range.start >= range.end => break,
            Some(vma) if vma.range.end > range.start => found.push(vma),
            _ => {}
        }
    }
    Some(found)
}

fn maps_line(line: &[u8]) -> Option<Vma> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut next = || str::from_utf8(fields.next()?).ok();
    let (span, access, _offset, device, _inode) = (next()?, next()?.as_bytes(), next()?, next()?, next()?);
    let ((start, end), (major, minor)) = (span.split_once('-')?, device.split_once(':')?);
    Some(Vma {
        range: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
        readable: access.contains(&b'r'),
        writable: access.contains(&b'w'),
        shared: access.contains(&b's'),
        device: libc::makedev(u32::from_str_radix(major, 16).ok()?, u32::from_str_radix(minor, 16).ok()?),
        path: vma_path(fields.next().unwrap_or_default().trim_ascii_start()),
        page_size: None,
    })
}

/// Returns an area's name if it is a path, as opposed to a label such as `[heap]`.
pub(super) fn vma_path(name: &[u8]) -> Option<PathBuf> {
    name.starts_with(b"/").then(|| OsStr::from_bytes(name).into())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CgroupVersion {
    V1,
    V2,
}

/// Returns the folders of the process's memory cgroups, each followed by those of its visible ancestors. The arguments
/// are the text of `/proc/self/mountinfo` and `/proc/self/cgroup`.
pub fn memory_cgroups(mountinfo: &str, membership: &str) -> Vec<(PathBuf, CgroupVersion)> {
    let mut found = Vec::new();
    for (version, root, mount_point) in mountinfo.lines().filter_map(cgroup_mount) {
        let Some(own) = membership.lines().find_map(|line| cgroup_path(line, version)) else { continue };
        // A container may mount only its own cgroup, under a path that the membership file does not show.
        let leaf = mount_point.join(own.strip_prefix(root).unwrap_or(Path::new("")));
        let visible = leaf.ancestors().take_while(|folder| folder.starts_with(mount_point));
        found.extend(visible.map(|folder| (folder.to_owned(), version)));
    }
    found
}

/// Returns the version, root and mount point of a line of `mountinfo`, if it mounts the memory controller.
fn cgroup_mount(line: &str) -> Option<(CgroupVersion, &Path, &Path)> {
    let (mount, filesystem) = line.split_once(" - ")?;
    let version = match filesystem.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => CgroupVersion::V2,
        ["cgroup", _, options, ..] if lists_memory(options) => CgroupVersion::V1,
        _ => return None,
    };
    let mut paths = mount.split(' ').skip(3).map(Path::new);
    Some((version, paths.next()?, paths.next()?))
}

/// Returns the path on a line of `/proc/self/cgroup`, if the line is for that version's memory controller.
fn cgroup_path(line: &str, version: CgroupVersion) -> Option<&Path> {
    let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
    let matches = match version {
        CgroupVersion::V1 => lists_memory(controllers),
        CgroupVersion::V2 => controllers.is_empty(),
    };
    matches.then_some(Path::new(path))
}

fn lists_memory(list: &str) -> bool {
    list.split(',').any(|item| item == "memory")
}

/// What a cgroup is charged for, in bytes.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct CgroupUsage {
    /// Memory that the kernel cannot reclaim.
    pub used: usize,
    pub page_cache: usize,
}

/// Parses a cgroup's `memory.current` (in version 1, `memory.usage_in_bytes`) and its `memory.stat`.
pub fn cgroup_usage(version: CgroupVersion, usage: &str, stat: &str) -> CgroupUsage {
    let bytes = |name| field(stat, name).unwrap_or(0);
    // The `file` and `cache` fields would include shared memory, which cannot be reclaimed. Version 1 does not report
    // how much of the kernel's own memory can be.
    let (active, inactive, slab) = match version {
        CgroupVersion::V1 => (bytes("total_active_file"), bytes("total_inactive_file"), 0),
        CgroupVersion::V2 => (bytes("active_file"), bytes("inactive_file"), bytes("slab_reclaimable")),
    };
    let page_cache = active.saturating_add(inactive);
    CgroupUsage { used: number(usage).unwrap_or(0).saturating_sub(page_cache).saturating_sub(slab), page_cache }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_the_kernel_writes_them() {
        assert_eq!(id_list("0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        assert!(id_list("\n").is_empty());
        assert_eq!(allowed_nodes("Mems_allowed:\t03\nMems_allowed_list:\t0-1\n"), [0, 1]);
    }

    #[test]
    fn an_absurd_list_stays_short() {
        assert_eq!(id_list("0-2147483647,0-99999,-5"), Vec::from_iter(0..=MAX_ID));
    }

    #[test]
    fn a_kernel_release_has_a_major_and_a_minor_version() {
        assert_eq!(["6.11.0-19-generic", "6.1", "7", ""].map(kernel_version), [(6, 11), (6, 1), (7, 0), (0, 0)]);
    }

    #[test]
    fn huge_pages_that_are_promised_are_not_free() {
        let text = "MemTotal:  8 kB\nHugePages_Free:   5\nHugePages_Rsvd:   2\nHugepagesize:   2048 kB\n";
        let expected =
            Meminfo { total: Some(8192), available: None, huge_page_size: Some(2 << 20), free_huge_pages: 3 };
        assert_eq!(meminfo(text), expected);
        assert_eq!(meminfo("Hugepagesize: 0 kB"), Meminfo::default());
    }

    #[test]
    fn a_nodes_page_cache_and_reclaimable_slab_count_as_free() {
        let text = "Node 1 MemFree:   1 kB\nNode 1 Active(file):  2 kB\nNode 1 Inactive(file): 4 kB\n\
                    Node 1 Shmem: 8 kB\nNode 1 SReclaimable: 16 kB\nNode 1 SUnreclaim: 32 kB\n";
        assert_eq!(node_meminfo(text, 1), Some(NodeMemory { free: 23 << 10, page_cache: 6 << 10 }));
        assert_eq!(node_meminfo("", 1), None);
    }

    #[test]
    fn a_mappings_nodes_come_from_its_own_line() {
        let text = "00001000 default anon=1 N0=1\n00002000 bind:1 anon=5 N1=3 N3=2 kernelpagesize_kB=4\n";
        assert_eq!(nodes_of_mapping(text.as_bytes(), 0x2000), Some(vec![1, 3]));
        assert_eq!(nodes_of_mapping(text.as_bytes(), 0x3000), None);
    }

    #[test]
    fn a_container_sees_no_cgroup_above_its_mount() {
        let mounts = "1 0 0:1 /pod /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n2 0 0:2 / /cpu rw - cgroup cgroup rw,cpu";
        let folders = |membership| Vec::from_iter(memory_cgroups(mounts, membership).into_iter().map(|found| found.0));
        assert_eq!(folders("1:cpu:/x\n0::/pod/job"), ["/sys/fs/cgroup/job", "/sys/fs/cgroup"].map(Path::new));
        assert_eq!(folders("0::/elsewhere"), [Path::new("/sys/fs/cgroup")]);
    }
}
