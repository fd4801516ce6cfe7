//! What there is one of in a process: the list of pools, the default pools, the dedicated regions, the registrations,
//! and the response to memory pressure. The calls that take any address, or no pool, start here.

pub mod alloc;
mod dedicated;
mod default_pools;
pub mod entry;
mod exit;
mod pool_list;
pub mod pools;
pub mod pressure;
pub mod query;
pub mod registrations;
pub mod release;
pub mod report;
pub mod streams;

pub use default_pools::plain_pool;
