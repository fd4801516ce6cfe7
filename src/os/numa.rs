//! NUMA nodes, and placing pages on a chosen one.

use super::parsers::{self, NodeMemory};
use super::procfs;
use crate::base::error::{Result, ensure};
use crate::base::units::MIB;
use std::ffi::{c_int, c_ulong};
use std::fs::{File, read_to_string};
use std::io::BufReader;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;

const NODES: &str = "/sys/devices/system/node";
/// The bits in one word of a node mask.
const MASK_BITS: usize = c_ulong::BITS as usize;
/// After a first touch, the node of one page in every so many bytes is checked.
const SAMPLE_STRIDE: usize = 32 * MIB;

/// Returns the nodes that have memory. A kernel without NUMA has node 0.
pub fn nodes() -> &'static [i32] {
    static FOUND: OnceLock<Vec<i32>> = OnceLock::new();
    match procfs::cached(&FOUND, || Ok(parsers::id_list(&procfs::read(format!("{NODES}/has_memory"))?))) {
        Ok(nodes) if !nodes.is_empty() => nodes,
        _ => &[0],
    }
}

/// Returns the nodes that this thread's cpuset and memory policy allow, or `None` if they allow all.
pub fn bound_nodes() -> Option<Vec<i32>> {
    if nodes().len() < 2 {
        return None;
    }
    // This file can be read where `get_mempolicy` is refused.
    let cpuset_nodes = parsers::allowed_nodes(&procfs::read("/proc/self/status").unwrap_or_default());
    let mut allowed = nodes().to_vec();
    for binding in [cpuset_nodes, policy_nodes()] {
        // The kernel ignores a binding that would leave no node.
        if allowed.iter().any(|node| binding.contains(node)) {
            allowed.retain(|node| binding.contains(node));
        }
    }
    (allowed.len() < nodes().len()).then_some(allowed)
}

/// Returns the nodes of this thread's `MPOL_BIND` policy, which `numactl --membind` sets. Returns none for any other
/// policy, under which the kernel may use every node.
fn policy_nodes() -> Vec<i32> {
    const MAX_NODES: usize = 1024;
    // MPOL_F_STATIC_NODES | MPOL_F_NUMA_BALANCING. With MPOL_F_RELATIVE_NODES, the mask would not hold node numbers.
    const HARMLESS_FLAGS: c_int = 1 << 15 | 1 << 13;
    let (mut mode, mut mask): (c_int, [c_ulong; MAX_NODES / MASK_BITS]) = Default::default();
    // SAFETY: the kernel writes only `mode` and the mask, whose size it is told.
    let result =
        unsafe { libc::syscall(libc::SYS_get_mempolicy, &mut mode, mask.as_mut_ptr(), MAX_NODES, 0usize, 0usize) };
    if result != 0 || mode & !HARMLESS_FLAGS != libc::MPOL_BIND {
        return Vec::new();
    }
    let is_set = |node: &usize| mask[node / MASK_BITS] >> (node % MASK_BITS) & 1 != 0;
    (0..MAX_NODES).filter(is_set).map(|node| node as i32).collect()
}

pub fn meminfo_path(node: i32) -> PathBuf {
    format!("{NODES}/node{node}/meminfo").into()
}

pub fn memory_of(node: i32) -> Option<NodeMemory> {
    parsers::node_meminfo(&procfs::read(meminfo_path(node)).ok()?, node)
}

pub fn node_of_pci_device(bus_id: &str) -> Option<i32> {
    let text = read_to_string(format!("/sys/bus/pci/devices/{}/numa_node", bus_id.to_ascii_lowercase())).ok()?;
    parsers::number(&text)?.try_into().ok()
}

/// Returns the node of the page at `address`, or `None` if the kernel refuses to tell.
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

/// The node on which pages are wanted, on a machine that has several.
#[derive(Clone, Copy)]
pub struct NodePolicy {
    pub node: i32,
    /// Whether a page on another node is an error.
    pub strict: bool,
}

impl NodePolicy {
    /// Applies the policy to `range`, a mapping of ours, with `mbind`, and returns `None`. Where `mbind` is refused, as
    /// it is by default under Docker, returns [`Self::first_touch`] instead.
    pub fn bind(self, range: &Range<usize>) -> Result<Option<FirstTouch>> {
        let node = self.node as usize;
        // The kernel ignores the last bit that it is told of, so the mask has a spare word.
        let mut mask: Vec<c_ulong> = vec![0; node / MASK_BITS + 2];
        mask[node / MASK_BITS] = 1 << (node % MASK_BITS);
        let mode = if self.strict { libc::MPOL_BIND } else { libc::MPOL_PREFERRED } as usize;
        let bits = mask.len() * MASK_BITS;
        // SAFETY: a policy changes no contents, and the kernel is told the mask's size.
        let result =
            unsafe { libc::syscall(libc::SYS_mbind, range.start, range.len(), mode, mask.as_ptr(), bits, 0usize) };
        if result == 0 { Ok(None) } else { self.first_touch() }
    }

    /// Prepares to place pages without `mbind`. If this thread may run on none of the node's CPUs, a strict policy
    /// fails and any other returns `None`.
    pub fn first_touch(self) -> Result<Option<FirstTouch>> {
        let node = self.node;
        let local = parsers::id_list(&read_to_string(format!("{NODES}/node{node}/cpulist")).unwrap_or_default());
        let mut cpus = affinity();
        for cpu in (0..libc::CPU_SETSIZE).filter(|cpu| !local.contains(cpu)) {
            // SAFETY: the number is within the set.
            unsafe { libc::CPU_CLR(cpu as usize, &mut cpus) };
        }
        let first_touch = FirstTouch { policy: self, cpus };
        if first_touch.cpu_count() > 0 {
            return Ok(Some(first_touch));
        }
        ensure!(
            !self.strict,
            Unsupported,
            "these pages cannot be bound to NUMA node {node} with mbind, and this thread may run on none of its CPUs; \
             allow one or the other, or name no node"
        );
        Ok(None)
    }
}

/// Places pages on a node by faulting them in from its CPUs: by default, Linux allocates on the faulting CPU's node.
#[derive(Clone, Copy)]
pub struct FirstTouch {
    policy: NodePolicy,
    /// The node's CPUs that the creating thread may use. It is not empty.
    cpus: libc::cpu_set_t,
}

impl FirstTouch {
    pub fn cpu_count(&self) -> usize {
        // SAFETY: it only reads the set.
        unsafe { libc::CPU_COUNT(&self.cpus) as usize }
    }

    /// Keeps this thread on the node's CPUs until the guard is dropped.
    pub fn run_on_node(&self) -> AffinityGuard {
        let guard = AffinityGuard(affinity());
        set_affinity(&self.cpus);
        guard
    }

    /// Returns the node that the resident `range` ended up on, or `None` if it is on several or that is not known. The
    /// kernel uses another node when one is full, which is an error under a strict policy.
    pub fn resulting_node(&self, range: &Range<usize>) -> Result<Option<i32>> {
        let NodePolicy { node, strict } = self.policy;
        let samples = range.clone().step_by(SAMPLE_STRIDE).chain([range.end - 1]);
        let found: Vec<_> = match samples.map(node_of).collect() {
            Some(sampled) => sampled,
            // This walks the page tables of the whole process, which a small request should not pay for.
            None if strict || range.len() >= SAMPLE_STRIDE => nodes_of_mapping(range.start).unwrap_or_default(),
            None => Vec::new(),
        };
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

/// Returns the nodes of the mapping that starts at `start`. This file can be read where `get_mempolicy` is refused.
fn nodes_of_mapping(start: usize) -> Option<Vec<i32>> {
    parsers::nodes_of_mapping(BufReader::new(File::open("/proc/self/numa_maps").ok()?), start)
}

/// Restores this thread's CPU affinity on drop.
pub struct AffinityGuard(libc::cpu_set_t);

impl Drop for AffinityGuard {
    fn drop(&mut self) {
        set_affinity(&self.0);
    }
}

/// Returns the CPUs that this thread may run on, or an empty set if the call is refused.
fn affinity() -> libc::cpu_set_t {
    // SAFETY: zeroes are an empty set.
    let mut cpus = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel is told the set's size.
    unsafe { libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut cpus) };
    cpus
}

fn set_affinity(cpus: &libc::cpu_set_t) {
    // SAFETY: the kernel is told the set's size.
    unsafe { libc::sched_setaffinity(0, size_of_val(cpus), cpus) };
}
