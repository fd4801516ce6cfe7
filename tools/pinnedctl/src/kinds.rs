//! The kinds of memory that `doctor` tries and `bench` times.

use pinned::{Backing, Error, ErrorKind, Memory};

/// Those that pin.
pub const BACKINGS: [Backing; 4] = [Backing::Mapped, Backing::Registered, Backing::HostAlloc, Backing::OsLocked];

pub fn near(gpu: Option<usize>) -> Memory {
    gpu.map_or(Memory::new(), |ordinal| Memory::new().gpu(ordinal))
}

/// An error without what it says of our own pool, or for the tenth time of a missing driver.
pub fn cause(error: &Error) -> String {
    if error.kind() == ErrorKind::NoDriver {
        return "there is no usable GPU".into();
    }
    let message = error.to_string();
    let cause = message.split_once(": ").filter(|(work, _)| work.starts_with("pool \"")).map(|(_, cause)| cause);
    cause.unwrap_or(&message).trim_end_matches("; no pool has idle memory to give back").into()
}

/// Refuses a `--gpu` that the driver does not see, so that a slip is not taken for a fault of the machine.
pub fn check_gpu(gpu: Option<usize>) -> anyhow::Result<()> {
    if let (Some(ordinal), Ok(driver)) = (gpu, pinned::internal::driver()) {
        let count = driver.devices().len();
        anyhow::ensure!(ordinal < count, "there is no GPU {ordinal}; the driver sees {count}");
    }
    Ok(())
}
