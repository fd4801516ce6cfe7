//! Why a call is left to the driver.

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Small,
    NotPageable,
    NarrowRows,
    Flags,
    Arguments,
    Capture,
    WouldWait,
    Context,
    Refused,
    OldDriver,
    Platform,
    Memory,
    Library,
    Off,
}

impl Reason {
    /// Returns the words of the summary.
    pub fn text(self) -> &'static str {
        match self {
            Self::Small => "below 2 MiB",
            Self::NotPageable => "not between pageable memory and a GPU",
            Self::NarrowRows => "rows below 512 bytes",
            Self::Flags => "write-combined memory, or other flags that only the driver has",
            Self::Arguments => "arguments that only the driver can judge",
            Self::Capture => "the stream was being captured",
            Self::WouldWait => "the stream was busy, and the driver might not have waited for it",
            Self::Context => "a green context, or a stream of another context",
            Self::Refused => {
                "the driver refuses calls here: no context, a stream callback, another capture or an earlier fault"
            }
            Self::OldDriver => "the driver is older than CUDA 12",
            Self::Platform => "this GPU reads pageable memory itself, or cannot use registered memory in place",
            Self::Memory => "PINNED_LIMIT, or the machine's free memory",
            Self::Library => "the library refused the arguments, or failed",
            Self::Off => "PINNED_PRELOAD is 0, or PINNED_BACKING is pageable",
        }
    }
}

pub type Attempt<T = ()> = Result<T, Reason>;

pub fn require(condition: bool, otherwise: Reason) -> Attempt {
    if condition { Ok(()) } else { Err(otherwise) }
}
