//! The checking mode's report when the process ends.

use super::{pools, registrations};
use crate::base::units::Bytes;
use crate::base::{log, options};
use crate::os::fork;

/// This runs after the program's own `atexit` handlers and static destructors, which may still free blocks.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = report;

extern "C" fn report() {
    if fork::is_child() || !options::if_read().is_some_and(|options| options.check) {
        return;
    }
    let _ = std::panic::catch_unwind(|| {
        pools::all().iter().for_each(|pool| pool.check_at_exit());
        let registered = registrations::stats().registered_bytes;
        if registered > 0 {
            log::report(format_args!("leak at exit: {} is still registered", Bytes(registered)));
        }
    });
}
