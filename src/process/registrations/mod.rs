//! Registrations: the caller's own memory, pinned in place. Ranges are tracked by the byte, as the driver tracks them.
//!
//! A call claims its range in the [`Registry`](registry::Registry), pins or unpins it with no lock held, and then
//! commits the result. Other calls on the same bytes wait for that.

mod calls;
mod global;
mod pin;
mod records;
mod refusal;
mod registry;

pub use calls::{import, register, unregister};
pub use global::{driver_ns, info, list, start_of, stats, with_uses};
pub use pin::Options;
