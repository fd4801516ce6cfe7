//! The preload library's own variables. They are read at the program's first call that could be taken over.

use std::io::Write;
use std::sync::OnceLock;

pub struct Settings {
    pub takes_over: bool,
    pub summary: bool,
    /// False under a limit, where the library could not take freed pages back to make room, and in the checking mode,
    /// which would report them as leaks.
    pub keeps_spares: bool,
    /// The process that made that first call.
    process: u32,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();

#[inline]
pub fn get() -> &'static Settings {
    SETTINGS.get_or_init(|| Settings {
        takes_over: switch("PINNED_PRELOAD", true) && variable("PINNED_BACKING") != "pageable",
        summary: switch("PINNED_SUMMARY", false),
        keeps_spares: variable("PINNED_LIMIT").is_empty() && !switch("PINNED_CHECK", false),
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

fn variable(name: &str) -> String {
    std::env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_ascii_lowercase()
}

/// An invalid value counts as the default here. The library checks every variable, and reports it at the first takeover.
fn switch(name: &str, default: bool) -> bool {
    match variable(name).as_str() {
        "1" | "true" | "yes" | "on" => true,
        "0" | "false" | "no" | "off" => false,
        _ => default,
    }
}

/// Reports a mistake in the set-up. The program has no call that could return it.
pub fn warn(message: &str) {
    let _ = std::io::stderr().write_all(format!("pinned: {message}\n").as_bytes());
}
