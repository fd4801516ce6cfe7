//! The caches in front of a pool's heap.
//!
//! Each thread has a [`ThreadCache`] for each pool that it uses, which it finds in the pool's [`CacheTable`] and uses
//! without a lock. The pool's [`CacheSet`], under the pool's lock, enables and flushes those caches. It also has the
//! transfer cache, which carries blocks from threads that release to threads that acquire.

mod biased_lock;
mod bins;
mod set;
mod table;
mod thread_cache;
mod thread_exit;

pub use set::CacheSet;
pub use table::{CacheTable, LocalCache};
pub use thread_cache::ThreadCache;
pub use thread_exit::CacheOwner;
