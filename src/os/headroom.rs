//! How much more memory this process can touch before the kernel kills it.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// The tightest of the machine and the memory cgroups above this process.
#[derive(Debug, PartialEq, Eq)]
pub struct Headroom {
    /// What is free now. The page cache counts as free.
    pub free: usize,
    /// What would be free if nothing were used.
    pub total: usize,
    /// The cgroup that sets `free`, if it is not the machine.
    pub cgroup: Option<PathBuf>,
}

/// The file names of one cgroup version.
struct Files {
    limit: &'static str,
    usage: &'static str,
    page_cache: [&'static str; 2],
}

const V1: Files = Files {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    page_cache: ["total_active_file", "total_inactive_file"],
};
const V2: Files = Files { limit: "memory.max", usage: "memory.current", page_cache: ["active_file", "inactive_file"] };

type Cgroups = Vec<(PathBuf, &'static Files)>;

pub fn measure() -> Headroom {
    static CGROUPS: OnceLock<Cgroups> = OnceLock::new();
    let read = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
    let cgroups = CGROUPS.get_or_init(|| find_cgroups(&read("/proc/self/mountinfo"), &read("/proc/self/cgroup")));
    measure_in(&read("/proc/meminfo"), cgroups)
}

fn measure_in(meminfo: &str, cgroups: &Cgroups) -> Headroom {
    let machine = |name| field(meminfo, name).map_or(usize::MAX, |kib| kib.saturating_mul(1024));
    let mut headroom = Headroom { free: machine("MemAvailable:"), total: machine("MemTotal:"), cgroup: None };
    let machine_total = headroom.total;
    for (folder, files) in cgroups {
        let number = |name| read_to_string(folder.join(name)).ok()?.trim().parse::<usize>().ok();
        let Some(limit) = number(files.limit).filter(|&limit| limit < machine_total) else { continue };
        let stat = read_to_string(folder.join("memory.stat")).unwrap_or_default();
        let page_cache = files.page_cache.iter().filter_map(|name| field(&stat, name)).fold(0, usize::saturating_add);
        let free = limit.saturating_sub(number(files.usage).unwrap_or(0).saturating_sub(page_cache));
        headroom.total = headroom.total.min(limit);
        if free < headroom.free {
            (headroom.free, headroom.cgroup) = (free, Some(folder.clone()));
        }
    }
    headroom
}

pub(super) fn field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok())
}

/// The folders of our memory cgroups and of all their visible ancestors, in both versions.
fn find_cgroups(mountinfo: &str, membership: &str) -> Cgroups {
    let has_memory = |list: &str| list.split(',').any(|item| item == "memory");
    let folders = |line: &str| {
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
        Some(visible.map(|folder| (folder.to_owned(), if unified { &V2 } else { &V1 })).collect::<Vec<_>>())
    };
    mountinfo.lines().filter_map(folders).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: &str = "MemTotal:       1000 kB\nMemFree:   10 kB\nMemAvailable:    800 kB\n";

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
        let found = measure_in(MEMINFO, &find_cgroups(&mounts, "3:cpu:/x\n2:memory:/box/job\n0::/pod/job"));
        let name = |folder: PathBuf| folder.strip_prefix(top.path()).unwrap().display().to_string();
        (found.free, found.total, found.cgroup.map(name))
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
    fn a_full_parent_binds_a_roomy_child() {
        let nested =
            [("two/pod/job/memory.max", "9000"), ("two/pod/memory.max", "20000"), ("two/pod/memory.current", "19900")];
        assert_eq!(headroom(&nested), (100, 9000, Some("two/pod".into())));
    }
}
