//! Copies of blocks by number. A [`Layout`] is checked once, and a call then names only pairs of blocks.
//!
//! | File | Holds |
//! |---|---|
//! | `shape` | The planes as the caller describes them, and the checks that need no driver |
//! | `placement` | What memory the planes lie in, which the validator is asked once |
//! | `ids` | Finding, checking and consuming the ids of one call |
//! | `launch` | The table and the argument of the kernel in `kernels/blocks.cu` |
//! | `fallback` | The driver's calls that do the same without the kernel |
//! | `instance` | [`Layout`] |

mod fallback;
mod ids;
mod instance;
mod launch;
mod placement;
mod shape;

pub use ids::{IdArray, IdSize, Pairs};
pub use instance::Layout;
pub use shape::{Plane, Shape};
