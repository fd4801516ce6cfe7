//! Any bytes as a dump for `pinnedctl report`.

#![no_main]

use std::io::Write;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = pinned_fuzz::scratch_file();
    file.write_all(bytes).unwrap();
    if let Err(reason) = pinned_fuzz::report(file) {
        assert!(!reason.contains(char::is_control), "{reason:?} could steer a terminal");
    }
});
