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

/// What the rest of the library has to know about a backing.
struct Properties {
    name: &'static str,
    needs_cuda: bool,
    grows_in_place: bool,
    starts_zeroed: bool,
}

impl Backing {
    fn properties(self) -> Properties {
        let (name, needs_cuda, grows_in_place, starts_zeroed) = match self {
            Self::Mapped => ("mapped", true, true, false),
            Self::Registered => ("registered", true, false, true),
            Self::HostAlloc => ("host-alloc", true, false, false),
            Self::OsLocked => ("OS-locked", false, true, true),
            Self::Pageable => ("pageable", false, true, true),
        };
        Properties { name, needs_cuda, grows_in_place, starts_zeroed }
    }

    /// Returns whether CUDA pins it.
    pub fn needs_cuda(self) -> bool {
        self.properties().needs_cuda
    }

    /// Returns whether it can be added piece by piece to reserved addresses, so that free blocks merge across pieces.
    pub(crate) fn grows_in_place(self) -> bool {
        self.properties().grows_in_place
    }

    /// Returns whether new memory reads as zero. The kernel zeroes the pages that the driver does not make.
    pub(crate) fn starts_zeroed(self) -> bool {
        self.properties().starts_zeroed
    }

    /// Returns its name in messages, such as "host-alloc".
    pub fn name(self) -> &'static str {
        self.properties().name
    }
}
