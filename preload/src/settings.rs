//! The preload library's own variables. They are read at the program's first call that could be taken over.

use std::io::Write;
use std::sync::OnceLock;

pub struct Settings {
    pub takes_over: bool,
    pub summary: bool,
    /// Whether `PINNED_LIMIT` is set. The library reads its value.
    pub has_limit: bool,
    /// The process that made that first call.
    process: u32,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();

#[inline]
pub fn get() -> &'static Settings {
    SETTINGS.get_or_init(|| Settings {
        takes_over: switch("PINNED_PRELOAD", true),
        summary: switch("PINNED_SUMMARY", false),
        has_limit: std::env::var_os("PINNED_LIMIT").is_some_and(|text| !text.is_empty()),
        process: std::process::id(),
    })
}

/// Returns the settings if this very process has read them.
pub fn if_active() -> Option<&'static Settings> {
    SETTINGS.get().filter(|settings| settings.is_of_this_process())
}

impl Settings {
    /// Returns false in a child that was forked after they were read. CUDA does not work there, and any lock may belong to
    /// a thread that no longer exists.
    pub fn is_of_this_process(&self) -> bool {
        self.process == std::process::id()
    }
}

fn switch(variable: &str, default: bool) -> bool {
    let text = std::env::var_os(variable).unwrap_or_default();
    match text.to_string_lossy().trim().to_ascii_lowercase().as_str() {
        "" => default,
        "1" | "true" | "yes" | "on" => true,
        "0" | "false" | "no" | "off" => false,
        _ => {
            warn(&format!("{variable} is {text:?}, which counts as 0; set it to 1 or 0, or unset it"));
            false
        }
    }
}

/// Reports a mistake in the set-up. The program has no call that could return it.
pub fn warn(message: &str) {
    let _ = std::io::stderr().write_all(format!("pinned: {message}\n").as_bytes());
}
