//! Reads the text files of `/proc` and `/sys`.

#![forbid(unsafe_code)]

use super::parsers::{self, Meminfo};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::OnceLock;

pub(super) const MEMINFO: &str = "/proc/meminfo";

/// Returns a file's text, which is empty if the file is missing or forbidden. Any other failure, such as a lack of
/// descriptors, may be temporary, and is an error.
pub fn read(path: impl AsRef<Path>) -> io::Result<String> {
    let path = path.as_ref();
    match std::fs::read(path) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(String::new()),
        Err(error) => Err(io::Error::new(error.kind(), format!("{} cannot be read: {error}", path.display()))),
    }
}

/// Caches the first value that `find` returns. After a failure, the next call tries again.
pub fn cached<T: 'static>(cell: &'static OnceLock<T>, find: impl FnOnce() -> io::Result<T>) -> io::Result<&'static T> {
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let value = find()?;
    Ok(cell.get_or_init(|| value))
}

pub(super) fn meminfo() -> io::Result<Meminfo> {
    Ok(parsers::meminfo(&read(MEMINFO)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_cached_and_a_failure_is_not() {
        static CELL: OnceLock<u32> = OnceLock::new();
        assert!(cached(&CELL, || Err(io::Error::from_raw_os_error(libc::EMFILE))).is_err());
        assert_eq!(cached(&CELL, || Ok(1)).unwrap(), &1);
        assert_eq!(cached(&CELL, || Ok(2)).unwrap(), &1);
    }

    #[test]
    fn a_missing_file_is_empty_and_another_failure_names_the_file() {
        assert_eq!(read("/proc/self/no-such-file").unwrap(), "");
        assert!(read("/proc/self").unwrap_err().to_string().starts_with("/proc/self cannot be read"));
    }
}
