//! Amounts, and the values of the `PINNED_*` variables.

#![no_main]

use pinned::ErrorKind;
use pinned::internal::{Amount, Bytes, validate_setting};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let amount = Amount::parse(text.trim());
    match amount {
        Some(Amount::Bytes(size)) => check_size(size),
        Some(Amount::Percent(share)) => assert!(share > 0.0 && share <= 100.0),
        None => {}
    }
    for variable in [
        "PINNED_LIMIT",
        "PINNED_HEADROOM",
        "PINNED_BACKING",
        "PINNED_THREADS",
        "PINNED_CHECK",
        "PINNED_REQUIRE_CUDA",
        "PINNED_LOG",
    ] {
        match validate_setting(variable, &text).expect("it is a setting") {
            Ok(options) => assert_eq!(options.limit, amount.filter(|_| variable == "PINNED_LIMIT")),
            Err(error) => {
                let message = error.to_string();
                assert!(error.kind() == ErrorKind::InvalidArgument && message.starts_with(variable));
                assert!(!message.contains(char::is_control), "{message:?} is not one plain line");
            }
        }
    }
});

/// A size from a message can be typed back in, and means the same within its two decimals.
fn check_size(size: usize) {
    assert!((1..=isize::MAX as usize).contains(&size));
    match Amount::parse(&Bytes(size).to_string()) {
        Some(Amount::Bytes(again)) => assert!(again.abs_diff(size) <= size / 100, "{size} came back as {again}"),
        other => assert!(size > isize::MAX as usize / 2, "{size} came back as {other:?}"),
    }
}
