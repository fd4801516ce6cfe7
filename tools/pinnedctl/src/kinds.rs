//! The kinds of memory that `doctor` tries and `bench` times.

use pinned::{Backing, Error, ErrorKind, Memory};

/// The backings that pin memory.
pub const BACKINGS: [Backing; 4] = [Backing::Mapped, Backing::Registered, Backing::HostAlloc, Backing::OsLocked];

pub fn near(gpu: Option<usize>) -> Memory {
    gpu.map_or(Memory::new(), |ordinal| Memory::new().gpu(ordinal))
}

/// Returns an error's message without the name of the tool's own pool. A missing driver is reported briefly, since
/// every trial repeats it.
pub fn cause(error: &Error) -> String {
    if error.kind() == ErrorKind::NoDriver {
        return "there is no usable GPU".into();
    }
    let message = error.to_string();
    let cause = match message.split_once(": ") {
        Some((context, cause)) if context.starts_with("pool \"") => cause,
        _ => &message,
    };
    cause.trim_end_matches("; no pool has idle memory to give back").into()
}

/// Refuses a `--gpu` that the driver does not see, so that a typo is not reported as a problem of the machine.
pub fn check_gpu(gpu: Option<usize>) -> anyhow::Result<()> {
    if let (Some(ordinal), Ok(driver)) = (gpu, pinned::internal::driver()) {
        let count = driver.devices().len();
        anyhow::ensure!(ordinal < count, "there is no GPU {ordinal}; the driver sees {count}");
    }
    Ok(())
}
