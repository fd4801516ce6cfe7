//! Everything that the library asks of Linux.
//!
//! | Subject | File | Primitives |
//! |---|---|---|
//! | The system | `system` | The kernel's version, resource limits, random numbers |
//! | | `procfs`, `parsers` | Reading the files of `/proc`, `/sys` and the cgroups; parsing their text |
//! | Making memory | `page`, `huge` | Page sizes, `madvise`, and which pages are huge |
//! | | `mapping`, `shared` | Mappings that we own; sealed memfds |
//! | | `prefault` | Faulting pages in on several threads |
//! | | `lock` | `mlock` |
//! | | `numa` | Nodes, and placing pages on one |
//! | Others' memory | `maps`, `inspect` | The mappings of a range; whether it is mapped, resident and accessible |
//! | | `footprint` | How much memory pinning it would take |
//! | Free memory | `cgroup`, `headroom` | The limits and usage of the machine, its nodes and its cgroups |
//! | | `claims` | Telling other processes about memory that the kernel does not count |
//! | Threads | `thread`, `spawn`, `parallel` | A thread's identity, scheduling, signals and exit hook; starting one; helper threads that end with the call |
//! | | `barrier` | An asymmetric memory barrier, on `membarrier` |
//! | | `fork`, `exit` | Detecting a forked child; making `exit` wait for a thread's work |
//! | Data | `copy` | `memcpy` of ranges and rows with non-temporal stores, and prefetching |
//! | | `file`, `file_window` | Reading and writing ranges of the caller's files; writing them through a mapping |
//! | | `output` | Writing to a stream's descriptor, and replacing a file |

pub mod barrier;
mod cgroup;
pub mod claims;
pub mod copy;
pub mod exit;
pub mod file;
pub mod file_window;
pub mod footprint;
pub mod fork;
pub mod headroom;
pub mod huge;
pub mod inspect;
pub mod lock;
pub mod mapping;
mod maps;
pub mod numa;
pub mod output;
pub mod page;
pub mod parallel;
pub mod parsers;
pub mod prefault;
pub mod procfs;
pub mod shared;
pub mod spawn;
pub mod system;
pub mod thread;

pub use page::{HUGE_PAGE, page_size, pages_of};
pub use system::{kernel_version, random};
