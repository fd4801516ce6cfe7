//! The ways in which memory is pinned.

#![forbid(unsafe_code)]

/// How memory is pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// Made by `cuMemCreate` in one growing range. Getting and returning it stalls no other thread, but some CUDA calls
    /// mistake or refuse it: see [`Pool`](crate::Pool).
    Mapped,
    /// Given to `cuMemHostRegister`. The fastest to get; returning it waits for running kernels.
    Registered,
    /// From `cuMemHostAlloc`. Returning it waits for running kernels.
    HostAlloc,
    /// Locked with `mlock`, and unknown to CUDA. The default with no GPU.
    OsLocked,
    /// Not pinned at all.
    Pageable,
}

impl Backing {
    /// Returns whether CUDA pins it.
    pub fn needs_cuda(self) -> bool {
        matches!(self, Self::Mapped | Self::Registered | Self::HostAlloc)
    }

    /// Returns whether it can be added piece by piece to reserved addresses, so that free blocks merge across pieces.
    pub(crate) fn grows_in_place(self) -> bool {
        !matches!(self, Self::Registered | Self::HostAlloc)
    }

    /// Returns its name in messages, such as "host-alloc".
    pub fn name(self) -> &'static str {
        match self {
            Self::Mapped => "mapped",
            Self::Registered => "registered",
            Self::HostAlloc => "host-alloc",
            Self::OsLocked => "OS-locked",
            Self::Pageable => "pageable",
        }
    }
}
