//! The settings that come from the environment. They are read once, at first use.

#![forbid(unsafe_code)]

use crate::base::backing::Backing;
use crate::base::error::{Result, error};
use crate::base::units::Amount;
use std::sync::OnceLock;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    pub require_cuda: bool,
    pub log: bool,
    pub check: bool,
    pub limit: Option<Amount>,
    /// The backing for a request that names none, if its other settings allow it.
    pub backing: Option<Backing>,
    /// Whether the check of the machine's and the cgroups' free memory is skipped.
    pub ignore_headroom: bool,
    /// The most threads that prefault or fill memory, and the default of a copier.
    pub threads: Option<usize>,
}

struct Setting {
    variable: &'static str,
    expects: &'static str,
    /// Stores the value, or returns `None` if it is invalid.
    apply: fn(&mut Options, &str) -> Option<()>,
}

const SWITCH: &str = "1 or 0";
pub const MAX_THREADS: usize = 256;

const SETTINGS: &[Setting] = &[
    Setting {
        variable: "PINNED_LIMIT",
        expects: "a size such as 8G or 512MiB, or a share of memory such as 40%",
        apply: |options, text| Amount::parse(text).map(|amount| options.limit = Some(amount)),
    },
    Setting {
        variable: "PINNED_HEADROOM",
        expects: SWITCH,
        apply: |options, text| switch(text).map(|on| options.ignore_headroom = !on),
    },
    Setting {
        variable: "PINNED_BACKING",
        expects: "auto, mapped, registered, host-alloc or pageable",
        apply: |options, text| backing(text).map(|backing| options.backing = backing),
    },
    Setting {
        variable: "PINNED_THREADS",
        expects: "a number from 1 to 256",
        apply: |options, text| {
            let count = text.parse().ok().filter(|count| (1..=MAX_THREADS).contains(count));
            count.map(|count| options.threads = Some(count))
        },
    },
    Setting {
        variable: "PINNED_CHECK",
        expects: SWITCH,
        apply: |options, text| switch(text).map(|on| options.check = on),
    },
    Setting {
        variable: "PINNED_REQUIRE_CUDA",
        expects: SWITCH,
        apply: |options, text| switch(text).map(|on| options.require_cuda = on),
    },
    Setting { variable: "PINNED_LOG", expects: SWITCH, apply: |options, text| switch(text).map(|on| options.log = on) },
    // The preload library reads these two. They are listed so that `pinnedctl` knows and checks them.
    Setting { variable: "PINNED_PRELOAD", expects: SWITCH, apply: |_, text| switch(text).map(drop) },
    Setting { variable: "PINNED_SUMMARY", expects: SWITCH, apply: |_, text| switch(text).map(drop) },
];

fn switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// The inner `None` is `auto`. The dump spells host-alloc with an underscore, so that is accepted too.
fn backing(text: &str) -> Option<Option<Backing>> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Some(None),
        "mapped" => Some(Some(Backing::Mapped)),
        "registered" => Some(Some(Backing::Registered)),
        "host-alloc" | "host_alloc" => Some(Some(Backing::HostAlloc)),
        "pageable" => Some(Some(Backing::Pageable)),
        _ => None,
    }
}

fn parse(lookup: impl Fn(&str) -> Option<String>) -> Result<Options> {
    let mut options = Options::default();
    for Setting { variable, expects, apply } in SETTINGS {
        if let Some(text) = lookup(variable).filter(|text| !text.trim().is_empty()) {
            apply(&mut options, text.trim())
                .ok_or_else(|| error!(InvalidArgument, "{variable} is {text:?}; set it to {expects}, or unset it"))?;
        }
    }
    Ok(options)
}

/// Parses `text` as the value of `variable` alone. Returns `None` if there is no such variable.
pub fn validate(variable: &str, text: &str) -> Option<Result<Options>> {
    let known = SETTINGS.iter().any(|setting| setting.variable == variable);
    known.then(|| parse(|asked| (asked == variable).then(|| text.into())))
}

static OPTIONS: OnceLock<Result<Options>> = OnceLock::new();

/// Returns the settings if an earlier call has read them and they are valid.
fn if_read() -> Option<&'static Options> {
    OPTIONS.get()?.as_ref().ok()
}

/// Returns whether the settings have been read, and `PINNED_CHECK` is on.
pub fn is_checking() -> bool {
    if_read().is_some_and(|options| options.check)
}

/// Returns whether the settings have been read, and `PINNED_BACKING` names `backing`.
pub fn names_backing(backing: Backing) -> bool {
    if_read().is_some_and(|options| options.backing == Some(backing))
}

/// Returns `PINNED_THREADS`, if the settings have been read and it is set.
pub fn threads() -> Option<usize> {
    if_read()?.threads
}

/// Returns the settings, and reads them at the first call. If a variable is invalid, every call fails.
pub fn get() -> Result<&'static Options> {
    let read = || parse(|variable| std::env::var_os(variable).map(|text| text.to_string_lossy().into_owned()));
    OPTIONS.get_or_init(read).as_ref().map_err(Clone::clone)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_for_an_invalid_value_names_its_variable() {
        for setting in SETTINGS {
            let error = parse(|variable| (variable == setting.variable).then(|| "banana".into())).unwrap_err();
            assert!(error.to_string().starts_with(&format!("{} is \"banana\"", setting.variable)), "{error}");
        }
    }

    #[test]
    fn an_empty_variable_is_unset() {
        assert_eq!(parse(|_| Some(" ".into())).unwrap(), Options::default());
    }

    #[test]
    fn the_manual_lists_exactly_these_variables() {
        let manual = include_str!("../../docs/troubleshooting.md");
        let listed = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
        let listed: Vec<_> = listed.filter(|name| name.starts_with("PINNED_")).collect();
        assert_eq!(listed, SETTINGS.iter().map(|setting| setting.variable).collect::<Vec<_>>());
    }
}
