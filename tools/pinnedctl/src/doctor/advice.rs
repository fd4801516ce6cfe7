//! Derives advice from what was found on the machine.

use super::machine::{Driver, Machine};
use crate::text::{spelled, visible};
use pinned::Backing;
use pinned::internal::{self, Bytes, GIB};
use serde::Serialize;

/// With less room than this, an inference engine will soon be refused memory.
const LITTLE_ROOM: usize = GIB;

#[derive(Serialize)]
pub struct Advice {
    pub topic: &'static str,
    pub text: String,
}

/// Returns the advice, with the most serious first.
pub fn on(machine: &Machine) -> Vec<Advice> {
    let topics = [
        ("variables", variables(machine)),
        ("driver", driver(machine)),
        ("backings", backings(machine)),
        ("limits", limits(machine)),
        ("huge_pages", huge_pages(machine)),
        ("numa", numa(machine)),
    ];
    topics.into_iter().flat_map(|(topic, texts)| texts.into_iter().map(move |text| Advice { topic, text })).collect()
}

fn variables(machine: &Machine) -> Vec<String> {
    let mut texts = Vec::new();
    for variable in &machine.variables {
        match &variable.error {
            Some(error) => {
                texts.push(format!("{error}. Until then every allocation fails. The trials above ran without it."))
            }
            None if !variable.known => {
                texts.push(format!("{} is no setting of pinned; check its spelling.", visible(&variable.name, 60)))
            }
            None => {}
        }
    }
    let settings = internal::settings().cloned().unwrap_or_default();
    if settings.require_cuda && machine.gpus.is_empty() {
        texts
            .push("PINNED_REQUIRE_CUDA makes allocations fail without a GPU; unset it to get OS-locked memory.".into());
    }
    match settings.backing {
        Some(Backing::Pageable) => texts.push(
            "PINNED_BACKING=pageable turns pinning off, so copies are slower and block; unset it to get pinned memory."
                .into(),
        ),
        Some(Backing::Mapped) if machine.default.backing == Some("mapped") => texts.push(
            "PINNED_BACKING=mapped gives pinned_alloc memory for which cudaHostGetDevicePointer returns a wrong \
             address; unset it if any code makes that call."
                .into(),
        ),
        _ => {}
    }
    if settings.ignore_headroom && settings.limit.is_none() {
        texts.push(
            "PINNED_HEADROOM=0 skips the check of free memory, so the kernel may kill a process that asks for too \
             much; unset it, or set a PINNED_LIMIT that fits."
                .into(),
        );
    }
    if settings.check {
        texts.push(
            "PINNED_CHECK turns the caches off, which is slow; unset it unless you are looking for a bug.".into(),
        );
    }
    texts
}

fn driver(machine: &Machine) -> Vec<String> {
    const STUB_LIBRARY: i32 = 34;
    const NO_DEVICE: i32 = 100;
    const SYSTEM_NOT_READY: i32 = 802;
    const DRIVER_MISMATCH: i32 = 803;
    const COMPATIBILITY_UNSUPPORTED: i32 = 804;
    let Driver { error, cuda_error, batch_copies, .. } = &machine.driver;
    let text = match (error, *cuda_error, std::env::var_os("CUDA_VISIBLE_DEVICES")) {
        (None, ..) if *batch_copies => return Vec::new(),
        (None, ..) => {
            "A driver for CUDA 12.8 or later has the batch call, which copies scattered blocks faster.".into()
        }
        (_, Some(STUB_LIBRARY), _) => {
            "libcuda.so.1 is the toolkit's stub; take the stubs folder out of LD_LIBRARY_PATH.".into()
        }
        (_, Some(NO_DEVICE), Some(shown)) => {
            format!("CUDA_VISIBLE_DEVICES is {shown:?}; unset it, or name a GPU that exists.")
        }
        (_, Some(NO_DEVICE), None) => {
            "The driver sees no GPU; check nvidia-smi, and give a container its GPUs, as with docker run --gpus all."
                .into()
        }
        (_, Some(SYSTEM_NOT_READY), _) => "The GPUs are not ready; with NVSwitch, start nvidia-fabricmanager.".into(),
        (_, Some(DRIVER_MISMATCH | COMPATIBILITY_UNSUPPORTED), _) => {
            "libcuda.so.1 does not match the kernel's module; restart after an upgrade of the driver, or take a compat \
             folder out of LD_LIBRARY_PATH."
                .into()
        }
        (_, Some(_), _) => "The driver does not start; see what nvidia-smi and dmesg say.".into(),
        (_, None, _) => {
            "To use a GPU, install NVIDIA's driver where the loader finds its libcuda.so.1. A container gets \
                         that with docker run --gpus all."
                .into()
        }
    };
    vec![text]
}

fn backings(machine: &Machine) -> Vec<String> {
    let loss = |name: &str| match name {
        "mapped" => Some(
            "Pools that you create then use registered memory, as pinned_alloc does: they hold up other threads' \
             launches while they grow, and shrink only in calls that wait. It needs a driver for CUDA 12.2 or later.",
        ),
        "registered" => Some(
            "pinned_alloc and PINNED_DEVICE_MAP pools then use host-alloc memory, which is slower to get. Shareable \
             memory and pinned_register need it; see the cause above.",
        ),
        "host_alloc" => Some("Write-combined memory needs it; see the cause above."),
        _ => None,
    };
    if machine.gpus.is_empty() {
        return Vec::new();
    }
    if let Some(error) = &machine.default.error {
        return vec![format!("pinned_alloc fails: {error}.")];
    }
    let mut texts = Vec::new();
    for trial in &machine.backings {
        if trial.error.is_some()
            && let Some(loss) = loss(&trial.name)
        {
            texts.push(format!("There is no {} memory. {loss}", spelled(&trial.name)));
        }
    }
    texts
}

fn limits(machine: &Machine) -> Vec<String> {
    let (limits, mut texts) = (&machine.limits, Vec::new());
    let limited = internal::settings().is_ok_and(|settings| settings.limit.is_some());
    if limits.room_bytes < LITTLE_ROOM {
        let remedy = if limited && (limits.free_bytes >= LITTLE_ROOM || !limits.headroom_checked) {
            "raise PINNED_LIMIT".into()
        } else if let Some(folder) = &limits.cgroup {
            format!("raise the memory limit of the cgroup {}", visible(folder, 200))
        } else if let Some(nodes) = &limits.bound_nodes {
            format!("free some memory on the NUMA nodes {nodes:?}, or bind the process to more nodes")
        } else {
            "free some of the machine's memory. If a cache that Linux does not count as free holds it, such as that of \
             ZFS, set PINNED_HEADROOM=0"
                .into()
        };
        texts.push(format!("Only {} can be pinned now; {remedy}.", Bytes(limits.room_bytes)));
    }
    // `RLIMIT_MEMLOCK` does not limit the driver.
    if let Some(limit) = limits.memlock_bytes.filter(|&limit| limit < limits.room_bytes && limits.memlock_binds)
        && machine.gpus.is_empty()
    {
        texts.push(format!(
            "Without a GPU, memory past RLIMIT_MEMLOCK of {} is pageable; raise it with ulimit -l, or with \
             docker run --ulimit memlock=-1.",
            Bytes(limit)
        ));
    }
    let registration = internal::largest_registration();
    let (largest, who) = (registration.bytes, registration.imposed_by);
    if largest < limits.total_bytes && !machine.gpus.is_empty() {
        texts.push(format!("Give regions above {} a block_size: {who} cannot register more at once.", Bytes(largest)));
    }
    texts
}

fn huge_pages(machine: &Machine) -> Vec<String> {
    let remedy = match internal::transparent_allowed() {
        _ if machine.huge_pages[0].trial.error.is_none() || machine.default.error.is_some() => return Vec::new(),
        true => "None could be allocated; memory may be fragmented, or the process may have turned them off.",
        false => "Write madvise to /sys/kernel/mm/transparent_hugepage/enabled.",
    };
    vec![format!("Large regions are pinned faster on transparent huge pages. {remedy}")]
}

fn numa(machine: &Machine) -> Vec<String> {
    if machine.numa_nodes.len() < 2 || machine.default.error.is_some() {
        return Vec::new();
    }
    let lost = machine.gpus.iter().filter(|gpu| gpu.numa_node.is_none());
    let lost = lost
        .map(|gpu| format!("The node nearest to GPU {} is not known; name one with PINNED_NUMA_NODE.", gpu.ordinal));
    let closed = machine.numa_nodes.iter().filter(|trial| trial.error.is_some()).map(|trial| {
        format!(
            "Memory cannot be put on node {}; check the cpuset, and allow mbind (docker run --cap-add SYS_NICE).",
            trial.name
        )
    });
    lost.chain(closed).collect()
}
