//! Counts all the memory that the library holds or has registered, and decides whether more may be pinned.
//!
//! A request must fit under the process's *limit*, and in the *headroom* of each *scope*: the memory that the machine,
//! a cgroup or a set of NUMA nodes can still supply. Bytes that the kernel's counters do not show yet are published to
//! other processes as a *claim*. A [`Charge`] admits a request, and a [`Monitor`] follows it while its pages arrive.

mod account;
mod admission;
mod backoff;
mod charge;
mod limit;
mod monitor;
mod room;

pub use admission::checks_headroom;
pub use charge::Charge;
pub use limit::set as set_limit;
pub use monitor::Monitor;
pub use room::{check_node, could_ever_fit, limit, room};
