//! `pinnedctl run`: becomes a program that has the preload library.
//!
//! It replaces its own process, so signals, the exit status, the terminal and the process id are the program's own.

use crate::preload_library;
use anyhow::{Result, bail};
use std::env;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The exit statuses of `env` and `nice`, which a program rarely has itself.
const FAILED: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// How the parent left SIGPIPE. systemd, for one, has its services ignore it.
static INHERITED_SIGPIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

/// Rust's runtime ignores SIGPIPE before `main`, and its `exec` resets it. This runs earlier still.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn note_sigpipe() {
        // SAFETY: the runtime is about to do the same.
        INHERITED_SIGPIPE.store(unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) }, Relaxed);
    }
    note_sigpipe
};

/// Runs the command with these variables added. It returns only after a failure, with the exit status for that.
pub fn run(program: &OsStr, arguments: &[&OsString], variables: &[(&str, &str)]) -> (u8, anyhow::Error) {
    let mut command = Command::new(program);
    command.args(arguments).envs(variables.iter().copied());
    if let Err(error) = check_variables(variables).and_then(|()| add_preload(&mut command)) {
        return (FAILED, error);
    }
    // SAFETY: no process is forked, and an inherited handler is either the default or ignoring.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGPIPE, INHERITED_SIGPIPE.load(Relaxed));
            Ok(())
        });
    }
    let error = command.exec();
    let status = if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE };
    (status, anyhow::Error::new(error).context(format!("cannot run {program:?}")))
}

/// With an invalid variable the library refuses every call, and the program would run with nothing taken over.
fn check_variables(overridden: &[(&str, &str)]) -> Result<()> {
    for (name, value) in env::vars_os() {
        let name = name.to_string_lossy();
        if overridden.iter().all(|(other, _)| *other != name) {
            pinned::internal::validate_setting(&name, &value.to_string_lossy()).transpose()?;
        }
    }
    Ok(())
}

fn add_preload(command: &mut Command) -> Result<()> {
    let library = preload_library::find()?;
    let contains = |bytes: &[u8]| library.as_os_str().as_bytes().iter().any(|byte| bytes.contains(byte));
    if contains(b":$") || (contains(b" ") && contains(b";")) {
        bail!("the dynamic loader would split or expand the path {library:?}; move the package to a plainer one");
    }
    // `LD_PRELOAD` is split at spaces, and the search path is not.
    if let (true, Some(folder)) = (contains(b" "), library.parent()) {
        prepend(command, "LD_LIBRARY_PATH", folder.as_os_str());
        prepend(command, "LD_PRELOAD", preload_library::NAME.as_ref());
    } else {
        prepend(command, "LD_PRELOAD", library.as_os_str());
    }
    // Otherwise a program with gcc's AddressSanitizer refuses to start behind any preloaded library.
    prepend(command, "ASAN_OPTIONS", "verify_asan_link_order=0".as_ref());
    Ok(())
}

/// Ours goes first: a library before it that wraps `dlsym` could hide lookups from it.
fn prepend(command: &mut Command, variable: &str, first: &OsStr) {
    let rest = env::var_os(variable).filter(|rest| !rest.is_empty());
    let parts: Vec<&OsStr> = [first].into_iter().chain(rest.as_deref()).collect();
    command.env(variable, parts.join(OsStr::new(":")));
}
