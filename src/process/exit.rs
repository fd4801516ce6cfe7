//! The checking mode's report when the process ends.

use super::{dedicated, pool_list, registrations};
use crate::base::units::Bytes;
use crate::base::{log, options};
use crate::os::fork;

/// This runs after the program's own `atexit` handlers and static destructors, which may still free blocks.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = report;

extern "C" fn report() {
    if fork::is_child() || !options::is_checking() {
        return;
    }
    let _ = std::panic::catch_unwind(|| {
        for pool in pool_list::all() {
            pool.check_at_exit();
        }
        dedicated::check_at_exit();
        let registered = registrations::stats().registered_bytes;
        if registered > 0 {
            log::report(format_args!("leak at exit: {} is still registered", Bytes(registered)));
        }
    });
}
