//! The opaque type behind a pool's C handle. `Pool::as_raw` returns it, and `ffi` exports it.

/// The type that a [`pinned_pool_t`](crate::ffi::pinned_pool_t) names.
#[allow(non_camel_case_types)]
pub struct pinned_pool {
    _opaque: (),
}
