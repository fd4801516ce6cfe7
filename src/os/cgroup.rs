//! The memory cgroups that contain this process, of version 1 or 2.

#![forbid(unsafe_code)]

use super::parsers::{self, CgroupUsage, CgroupVersion};
use super::procfs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub struct Cgroup {
    folder: PathBuf,
    version: CgroupVersion,
}

impl Cgroup {
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Returns the memory limit in bytes, or `usize::MAX` if there is none.
    pub fn limit(&self) -> io::Result<usize> {
        let read = |name| io::Result::Ok(parsers::number(&self.read(name)?).unwrap_or(usize::MAX));
        match self.version {
            CgroupVersion::V1 => read("memory.limit_in_bytes"),
            // Above `memory.high` the kernel throttles the process until it has reclaimed enough, and pinned memory
            // cannot be reclaimed.
            CgroupVersion::V2 => Ok(read("memory.max")?.min(read("memory.high")?)),
        }
    }

    pub fn usage(&self) -> io::Result<CgroupUsage> {
        let stat = self.read("memory.stat")?;
        let usage = self.read(match self.version {
            CgroupVersion::V1 => "memory.usage_in_bytes",
            CgroupVersion::V2 => "memory.current",
        })?;
        Ok(parsers::cgroup_usage(self.version, &usage, &stat))
    }

    fn read(&self, name: &str) -> io::Result<String> {
        procfs::read(self.folder.join(name))
    }
}

/// Returns this process's memory cgroups and all their visible ancestors. The list is read once.
pub fn of_this_process() -> io::Result<&'static [Cgroup]> {
    static CGROUPS: OnceLock<Vec<Cgroup>> = OnceLock::new();
    let read = || Ok(find(&procfs::read("/proc/self/mountinfo")?, &procfs::read("/proc/self/cgroup")?));
    Ok(procfs::cached(&CGROUPS, read)?)
}

pub fn find(mountinfo: &str, membership: &str) -> Vec<Cgroup> {
    let found = parsers::memory_cgroups(mountinfo, membership);
    found.into_iter().map(|(folder, version)| Cgroup { folder, version }).collect()
}
