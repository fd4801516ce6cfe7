//! Formats the diagnosis as text.

use super::advice::Advice;
use super::machine::{Gpu, Huge, Limits, Machine, Trial};
use crate::text::{counted, section, spelled, visible};
use pinned::internal::Bytes;

pub fn describe(machine: &Machine, advice: &[Advice]) -> String {
    let Machine { library, linux, cpus, driver, default, .. } = machine;
    let version = || format!("for CUDA {}", driver.cuda_version.as_deref().unwrap_or("of an unknown version"));
    let driver = ("driver".into(), driver.error.clone().unwrap_or_else(version));
    let default = ("default".into(), default.backing.map_or_else(|| outcome(default), spelled));
    let backings = machine.backings.iter().map(|trial| (spelled(&trial.name), outcome(trial)));
    let variables = machine.variables.iter().map(|it| (visible(&it.name, 60), visible(&it.value, 200)));
    let changes = advice.iter().enumerate().map(|(index, it)| (format!("{}.", index + 1), it.text.clone()));
    [
        format!("pinned {library} on Linux {linux}, with {}\n", counted(*cpus as u64, "CPU")),
        section("CUDA", [driver].into_iter().chain(machine.gpus.iter().map(gpu))),
        section("Backings", [default].into_iter().chain(backings)),
        section("NUMA", machine.numa_nodes.iter().map(|trial| (format!("node {}", trial.name), outcome(trial)))),
        section("Huge pages", machine.huge_pages.iter().map(huge_pages)),
        section("Limits", limits(&machine.limits).map(|(name, words)| (name.into(), words))),
        section("Variables", variables),
        if advice.is_empty() { "\nThere is nothing to change.\n".into() } else { section("What to change", changes) },
    ]
    .concat()
}

fn outcome(trial: &Trial) -> String {
    trial.error.as_ref().map_or("works".into(), |error| format!("no: {error}"))
}

fn gpu(Gpu { ordinal, name, pci_bus_id, numa_node }: &Gpu) -> (String, String) {
    let node = numa_node.map_or(String::new(), |node| format!(", near NUMA node {node}"));
    (format!("GPU {ordinal}"), format!("{name} at {pci_bus_id}{node}"))
}

fn huge_pages(Huge { trial, page_size, free_bytes }: &Huge) -> (String, String) {
    let words = match free_bytes {
        Some(0) => "none are free; only a program that requires them needs any (vm.nr_hugepages)".into(),
        Some(free) => format!("{}; {} is free", outcome(trial), Bytes(*free)),
        None => outcome(trial),
    };
    (format!("{}, {}", trial.name, Bytes(*page_size)), words)
}

fn limits(limits: &Limits) -> [(&'static str, String); 5] {
    let binding = if limits.memlock_binds { "for OS-locked memory only" } else { "which does not bind this process" };
    let nodes = limits.bound_nodes.as_ref().map_or(String::new(), |nodes| format!(", on the NUMA nodes {nodes:?}"));
    let unchecked = if limits.headroom_checked { "" } else { "; free memory is not checked" };
    [
        ("memory", format!("{} free of {}{nodes}", Bytes(limits.free_bytes), Bytes(limits.total_bytes))),
        ("cgroup", limits.cgroup.as_ref().map_or("none limits the free memory".into(), |it| visible(it, 200))),
        ("can be held now", format!("{}{unchecked}", Bytes(limits.room_bytes))),
        ("RLIMIT_MEMLOCK", limits.memlock_bytes.map_or("unlimited".into(), |it| format!("{}, {binding}", Bytes(it)))),
        ("one registration", format!("up to {}", Bytes(limits.largest_registration_bytes))),
    ]
}
