//! Finds the preload library that was installed with this program, by CMake or from the wheel.

use anyhow::{Context, Result};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

pub const NAME: &str = "libpinned_preload.so";
/// The folder of the libraries, from that of this program. CMake sets it.
const LIBRARY_DIR: &str = match option_env!("PINNED_BIN_TO_LIB") {
    Some(path) => path,
    None => "../lib",
};

/// Returns its absolute path, if the library that it opens is beside it.
pub fn find() -> Result<PathBuf> {
    let resolve = |path: PathBuf| {
        path.canonicalize().with_context(|| format!("cannot find {path:?}, which is installed with pinnedctl"))
    };
    let program = env::current_exe().context("cannot find pinnedctl's own file")?;
    let from_cmake = program.with_file_name(LIBRARY_DIR).join(NAME);
    let from_wheels =
        python_folders(&program.with_file_name("..")).into_iter().map(|folder| folder.join("pinned/lib").join(NAME));

    // Several installations can share a `bin`, as those for two Pythons in `~/.local` do. The latest wrote this program.
    let installed_at = |path: PathBuf| path.metadata().ok().map(|file| ((file.ctime(), file.ctime_nsec()), path));
    let latest = from_wheels.chain([from_cmake.clone()]).filter_map(installed_at).max_by_key(|(time, _)| *time);
    let library = resolve(latest.map_or(from_cmake, |(_, path)| path))?;
    resolve(library.with_file_name("libpinned.so.0")).map(|_| library)
}

/// Returns where pip puts packages when it puts programs in `prefix/bin`. With `--target`, that is `prefix` itself.
fn python_folders(prefix: &Path) -> Vec<PathBuf> {
    let mut folders = vec![prefix.to_owned()];
    for lib in ["lib", "lib64"] {
        let Ok(entries) = fs::read_dir(prefix.join(lib)) else { continue };
        for entry in entries.flatten().filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3")) {
            folders.extend(["site-packages", "dist-packages"].map(|name| entry.path().join(name)));
        }
    }
    folders
}
