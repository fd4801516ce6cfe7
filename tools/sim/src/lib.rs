//! A simulated `libcuda.so.1`, for tests only. It is loaded the way the real one is.
//!
//! Its streams run on threads, and it refuses, waits and loses registrations where the real driver does. When the two
//! disagree, this one is wrong. No figure of speed comes from it.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SIM_DEVICES` | How many GPUs there are; 1 by default |
//! | `SIM_NODES` | How many NUMA nodes there are; 1 by default. The GPUs take turns on them |
//! | `SIM_HOST_PAGE_TABLES` | With 1, copies of pageable memory are asynchronous too, unpinning waits for nothing, and a read-only mapping needs no flag, as may be on Grace |
//! | `SIM_MAPS_HOST` | With 0, the GPUs say that they cannot use mapped host memory |
//! | `SIM_SAME_ADDRESS` | With 0, each registration has another device address, as on WSL2. Its host address faults the batch call and kernels |
//! | `SIM_CONFIDENTIAL` | With 1, host memory can be neither registered nor mapped, and `cuMemHostAlloc` gives managed memory, as with confidential computing |
//! | `SIM_PIN_LIMIT` | The MiB beyond which registering and `cuMemHostAlloc` run out of memory, as on WSL2 |
//! | `SIM_UNREGISTER_WAITS`, `SIM_FREE_HOST_WAITS`, `SIM_FREE_WAITS` | With 0, that call does not wait for the GPU |
//! | `SIM_INIT` | What `cuInit` returns; 0 by default |
//!
//! [`control`] has the calls with which a test makes it fail and reads its counts. Every function has the safety
//! contract that the driver documents for its name.

#![allow(non_snake_case, unsafe_op_in_unsafe_fn, clippy::missing_safety_doc)]

/// Exports driver calls. Each body has the world, locked, and returns `Ok(())` or an error code.
macro_rules! driver_calls {
    ($($(#[$attribute:meta])* fn $name:ident($world:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        $(#[$attribute])*
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            #[allow(unused_mut)]
            let body = |mut $world: $crate::world::Locked| -> $crate::world::Result { $body };
            $crate::world::enter(stringify!($name)).and_then(body).err().unwrap_or(0)
        }
    )*};
}

mod blocks;
mod codes;
mod contexts;
pub mod control;
mod copies;
mod graphs;
#[cfg(feature = "modern")]
mod green;
mod host;
#[cfg(feature = "modern")]
mod mapped;
mod memsets;
mod proc_address;
mod protection;
mod streams;
mod work;
mod world;
