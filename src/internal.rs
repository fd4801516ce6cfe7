//! The internals that `pinnedctl` and the fuzzers use. They are not part of the API, and change without notice.

pub use crate::base::options::{get as settings, validate as validate_setting};
pub use crate::base::units::{Amount, Bytes, GIB, KIB, MIB};
pub use crate::driver::{Driver, get as driver, largest_registration};
pub use crate::dump::schema::{self as dump, backing_word};
pub use crate::os::headroom::{Scope, installed as installed_memory, tightest as headroom, total as total_memory};
pub use crate::os::huge::{reserved_free, reserved_size, transparent_allowed, transparent_size};
pub use crate::os::lock::{limit as lock_limit, limit_binds as lock_limit_binds};
pub use crate::os::numa::nodes as numa_nodes;
pub use crate::os::output::{follow_links, replace as replace_file};
pub use crate::os::parallel::cpus;
pub use crate::os::{kernel_version, parsers};
pub use crate::region::budget::{checks_headroom, room};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
