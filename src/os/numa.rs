//! NUMA nodes, and getting pages from a chosen one.

use super::procfs;
use crate::base::error::{Result, ensure};
use crate::base::units::MIB;
use std::ffi::{c_int, c_ulong};
use std::fs::read_to_string;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;

const NODES: &str = "/sys/devices/system/node";
/// Where the kernel was not told the node, a page in every so many bytes is checked.
const SAMPLE: usize = 32 * MIB;

/// The nodes that have memory. A kernel without NUMA has node 0.
pub fn nodes() -> &'static [i32] {
    static FOUND: OnceLock<Vec<i32>> = OnceLock::new();
    match procfs::cached(&FOUND, || Ok(parse_list(&procfs::read(format!("{NODES}/has_memory"))?))) {
        Ok(nodes) if !nodes.is_empty() => nodes,
        _ => &[0],
    }
}

/// The nodes that this thread's cpuset and memory policy leave it, unless that is all of them.
pub fn bound_nodes() -> Option<Vec<i32>> {
    if nodes().len() < 2 {
        return None;
    }
    let mut allowed = nodes().to_vec();
    for binding in [cpuset_nodes(), policy_nodes()] {
        // The kernel ignores a binding that would leave no node.
        if allowed.iter().any(|node| binding.contains(node)) {
            allowed.retain(|node| binding.contains(node));
        }
    }
    (allowed.len() < nodes().len()).then_some(allowed)
}

/// This file can be read where `get_mempolicy` is refused.
fn cpuset_nodes() -> Vec<i32> {
    let status = procfs::read("/proc/self/status").unwrap_or_default();
    parse_list(status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:")).unwrap_or_default())
}

/// The nodes of a policy such as `numactl --membind` sets. With any other, the kernel may take every node.
fn policy_nodes() -> Vec<i32> {
    const MOST_NODES: usize = 1024;
    const BITS: usize = c_ulong::BITS as usize;
    // MPOL_F_STATIC_NODES | MPOL_F_NUMA_BALANCING. With the third flag, the mask would not hold numbers of nodes.
    const FLAGS: c_int = 1 << 15 | 1 << 13;
    let (mut mode, mut mask): (c_int, [c_ulong; MOST_NODES / BITS]) = Default::default();
    // SAFETY: the kernel writes only `mode` and the mask, which has as many bits as is said.
    let result =
        unsafe { libc::syscall(libc::SYS_get_mempolicy, &mut mode, mask.as_mut_ptr(), MOST_NODES, 0usize, 0usize) };
    if result != 0 || mode & !FLAGS != libc::MPOL_BIND {
        return Vec::new();
    }
    (0..MOST_NODES).filter(|node| mask[node / BITS] >> (node % BITS) & 1 != 0).map(|node| node as i32).collect()
}

#[derive(Debug, PartialEq, Eq)]
pub struct NodeMemory {
    /// What is free, or can be reclaimed.
    pub free: usize,
    pub page_cache: usize,
}

pub fn meminfo_path(node: i32) -> PathBuf {
    format!("{NODES}/node{node}/meminfo").into()
}

pub fn memory_of(node: i32) -> Option<NodeMemory> {
    parse_meminfo(&procfs::read(meminfo_path(node)).ok()?, node)
}

fn parse_meminfo(text: &str, node: i32) -> Option<NodeMemory> {
    let bytes = |name| procfs::field(text, &format!("Node {node} {name}:")).map(|kib| kib * 1024);
    let page_cache = bytes("Active(file)").unwrap_or(0) + bytes("Inactive(file)").unwrap_or(0);
    Some(NodeMemory { free: bytes("MemFree")? + page_cache + bytes("SReclaimable").unwrap_or(0), page_cache })
}

/// Reads a list such as `0-3,8`.
fn parse_list(text: &str) -> Vec<i32> {
    let span = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    text.trim().split(',').filter_map(span).flatten().collect()
}

pub fn node_of_pci_device(bus_id: &str) -> Option<i32> {
    let text = read_to_string(format!("/sys/bus/pci/devices/{}/numa_node", bus_id.to_ascii_lowercase())).ok()?;
    text.trim().parse().ok()
}

/// The node of the page at `address`, where that can be known.
pub fn node_of(address: usize) -> Option<i32> {
    const NODE_OF_ADDRESS: c_ulong = 0b11; // MPOL_F_NODE | MPOL_F_ADDR
    if let &[only] = nodes() {
        return Some(only);
    }
    let mut node: c_int = -1;
    // SAFETY: the kernel checks the address, and writes only `node`.
    let result = unsafe { libc::syscall(libc::SYS_get_mempolicy, &mut node, 0usize, 0usize, address, NODE_OF_ADDRESS) };
    (result == 0).then_some(node)
}

/// Where pages are wanted, on a machine with several nodes.
#[derive(Clone, Copy)]
pub struct Site {
    pub node: i32,
    /// Whether pages of another node are an error.
    pub strict: bool,
}

/// Places pages by touching them on the node's CPUs.
#[derive(Clone, Copy)]
pub struct FirstTouch {
    site: Site,
    cpus: libc::cpu_set_t,
}

/// Keeps this thread on a node's CPUs until drop.
pub struct Visit(libc::cpu_set_t);

impl Site {
    /// Tells the kernel where the pages of `range`, a mapping of ours, go. Where that is refused, as Docker does by
    /// default, it gives the other way.
    pub fn bind(self, range: &Range<usize>) -> Result<Option<FirstTouch>> {
        let (node, bits) = (self.node as usize, c_ulong::BITS as usize);
        let mut mask: Vec<c_ulong> = vec![0; node / bits + 2];
        mask[node / bits] = 1 << (node % bits);
        let mode = if self.strict { libc::MPOL_BIND } else { libc::MPOL_PREFERRED } as usize;
        // SAFETY: a policy changes no contents, and the mask has as many bits as is said.
        let bound = unsafe {
            libc::syscall(libc::SYS_mbind, range.start, range.len(), mode, mask.as_ptr(), mask.len() * bits, 0usize)
        };
        if bound == 0 { Ok(None) } else { self.first_touch() }
    }

    /// `None` if this thread may run on none of the node's CPUs, and the site is not strict.
    pub fn first_touch(self) -> Result<Option<FirstTouch>> {
        let node = self.node;
        let local = parse_list(&read_to_string(format!("{NODES}/node{node}/cpulist")).unwrap_or_default());
        let mut cpus = affinity();
        // SAFETY: every number is within the set.
        let usable = unsafe {
            let distant = (0..libc::CPU_SETSIZE).filter(|cpu| !local.contains(cpu));
            distant.for_each(|cpu| libc::CPU_CLR(cpu as usize, &mut cpus));
            libc::CPU_COUNT(&cpus) > 0
        };
        ensure!(
            usable || !self.strict,
            Unsupported,
            "these pages cannot be bound to NUMA node {node} with mbind, and this thread may run on none of its CPUs; \
             allow one or the other, or name no node"
        );
        Ok(usable.then_some(FirstTouch { site: self, cpus }))
    }
}

impl FirstTouch {
    pub fn cpu_count(&self) -> usize {
        // SAFETY: it only reads the set.
        unsafe { libc::CPU_COUNT(&self.cpus) as usize }
    }

    pub fn visit(&self) -> Visit {
        let home = Visit(affinity());
        set_affinity(&self.cpus);
        home
    }

    /// The node that the touched `range` is on, if it is known to be one. The kernel takes another when one is full.
    pub fn outcome(&self, range: &Range<usize>) -> Result<Option<i32>> {
        let Site { node, strict } = self.site;
        let sampled: Option<Vec<_>> = range.clone().step_by(SAMPLE).chain([range.end - 1]).map(node_of).collect();
        // This walks the page tables of the whole process, which a small request should not pay for.
        let counted = || (strict || range.len() >= SAMPLE).then(|| nodes_of_mapping(range.start))?;
        let found = sampled.or_else(counted).unwrap_or_default();
        if let Some(other) = found.iter().find(|&&other| other != node) {
            ensure!(
                !strict,
                OutOfMemory,
                "pages came from NUMA node {other}, so node {node} is full or is not allowed"
            );
        }
        Ok(found.first().copied().filter(|first| found.iter().all(|other| other == first)))
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        set_affinity(&self.0);
    }
}

/// The nodes under the mapping that starts at `start`. This file can be read where `get_mempolicy` is refused.
fn nodes_of_mapping(start: usize) -> Option<Vec<i32>> {
    let (file, prefix) = (std::fs::File::open("/proc/self/numa_maps").ok()?, format!("{start:08x} "));
    let line =
        BufReader::new(file).split(b'\n').map_while(|line| line.ok()).find(|it| it.starts_with(prefix.as_bytes()))?;
    let node = |field: &str| field.strip_prefix('N')?.split_once('=')?.0.parse().ok();
    Some(String::from_utf8_lossy(&line).split(' ').filter_map(node).collect())
}

/// Empty if the kernel does not tell.
fn affinity() -> libc::cpu_set_t {
    // SAFETY: zeroes are an empty set, and the size is the set's.
    unsafe {
        let mut cpus = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut cpus);
        cpus
    }
}

fn set_affinity(cpus: &libc::cpu_set_t) {
    // SAFETY: the size is the set's.
    unsafe { libc::sched_setaffinity(0, size_of_val(cpus), cpus) };
}

#[cfg(test)]
mod tests {
    use super::{NodeMemory, parse_meminfo};

    #[test]
    fn a_nodes_page_cache_and_reclaimable_slab_count_as_free() {
        let text = "Node 1 MemFree:   1 kB\nNode 1 Active(file):  2 kB\nNode 1 Inactive(file): 4 kB\n\
                    Node 1 Shmem: 8 kB\nNode 1 SReclaimable: 16 kB\nNode 1 SUnreclaim: 32 kB\n";
        assert_eq!(parse_meminfo(text, 1), Some(NodeMemory { free: 23 << 10, page_cache: 6 << 10 }));
        assert_eq!(parse_meminfo("", 1), None);
    }

    #[test]
    fn lists_are_read_as_the_kernel_writes_them() {
        assert_eq!(super::parse_list("0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        assert_eq!(super::parse_list("\n"), []);
    }
}
