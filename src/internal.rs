//! What `pinnedctl` shares with the library. It is no part of the API, and changes without notice.

pub use crate::os::output::replace as replace_file;
pub use crate::units::Bytes;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
