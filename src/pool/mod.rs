//! Pools: a heap that grows and shrinks, behind one lock and the thread caches.
//!
//! The files come in four groups. Each uses only those before it.
//!
//! | Group | Files | Does |
//! |---|---|---|
//! | Settings and policy | `config`, `request`, `policy/` | Decide what to add and what to give back, as pure functions |
//! | Parts of the state | `arena`, `arenas`, `held_back`, `resizes`, `spare`, `wait_queue` | Keep their own invariants |
//! | The pool | `shared`, `state`, `exhaustion`, `instance` | Move blocks between the parts, under the lock |
//! | Operations | `resize`, `collect`, `shrink`, `grow`, `attempt`, `wait`, `acquire`, `release`, `reserve`, `spare_thread`, `lifecycle`, `report` | Call the driver, with the lock released |
//!
//! `hooks`, `layout`, `lock`, `released` and `shortage` hold small types that these share. A block is *released*, and a
//! region is *given back*. Where a `waits` argument selects regions, it takes only those whose release does, or does
//! not, wait for running kernels; `may_wait` allows both.
//!
//! A function that takes a `&mut Guard` may release the lock, through `Guard::unlocked` or `Guard::wait`. A method of
//! `PoolState` or of one of its parts cannot.
//!
//! Locks are taken in this order: the list of pools, or the registrations; one pool, or the dedicated regions; a
//! block's uses; then the leaves, such as a timeline, the address map and the budget. None is held across a call to
//! the driver, except in the checking mode, which has no warm path.

mod acquire;
mod arena;
mod arenas;
mod attempt;
mod collect;
mod config;
mod exhaustion;
mod grow;
mod held_back;
mod hooks;
mod instance;
pub mod layout;
mod lifecycle;
mod lock;
mod policy;
mod release;
mod released;
mod report;
mod request;
mod reserve;
mod resize;
mod resizes;
mod shared;
mod shortage;
mod shrink;
mod spare;
mod spare_thread;
mod state;
mod wait;
mod wait_queue;
#[cfg(test)]
mod wait_queue_tests;

pub use acquire::{acquire, acquire_cancellable, could_never_serve, try_acquire};
pub use collect::collect_before_release;
pub use config::{Config, Keep, SlotOptions};
pub use grow::prepare_for_blocks;
pub use hooks::{PoolId, ProcessHooks, Upkeep};
pub use instance::{Pool, report_leaks};
pub use lifecycle::{destroy, invalidate};
pub use policy::OWN_REGION_FROM;
pub use release::release;
pub use released::Released;
pub use report::{layout, stats};
pub use request::{Request, check_size};
pub use reserve::{reserve, reserve_initial};
pub use shortage::{Relief, Shortage};
pub use shrink::{give_back_all_idle, give_back_surplus, trim, unpin_idle, unpinnable_bytes};
pub use spare_thread::start as start_spare_thread;
