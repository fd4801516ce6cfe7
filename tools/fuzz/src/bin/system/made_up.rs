//! Stands in for `std`. No real file is opened, and nothing is remembered from one input to the next.

pub use std::*;

thread_local! {
    static INPUT: cell::RefCell<Vec<u8>> = const { cell::RefCell::new(Vec::new()) };
    static KEPT: cell::RefCell<Vec<rc::Rc<dyn any::Any>>> = const { cell::RefCell::new(Vec::new()) };
}

/// In `input`, each file is an `@`, the end of its path, a newline and its contents.
pub fn with_files(input: &[u8], read: fn()) {
    INPUT.set(input.into());
    read();
    KEPT.take();
}

fn keep<T>(value: T) -> &'static T {
    let kept = rc::Rc::new(value);
    KEPT.with_borrow_mut(|all| all.push(kept.clone()));
    // SAFETY: it lives until `with_files` ends, and the readers' results do not outlast that.
    unsafe { &*rc::Rc::as_ptr(&kept) }
}

/// Linux bounds the counts of CPUs, nodes and pages. A cgroup's figures can be anything.
fn most_digits(path: &[u8]) -> usize {
    match path {
        _ if path.ends_with(b"cpulist") || path.ends_with(b"has_memory") || path.ends_with(b"status") => 4,
        _ if path.ends_with(b"meminfo") => 8,
        _ => usize::MAX,
    }
}

pub mod fs {
    use std::io::{Cursor, Error, ErrorKind, Read, Result};
    use std::os::fd::{AsRawFd, RawFd};
    use std::path::Path;

    pub fn read(path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let path = path.as_ref().as_os_str().as_encoded_bytes();
        let contents = |file: &[u8]| {
            let (name, rest) = file.split_at(file.iter().position(|&byte| byte == b'\n')?);
            let possible = |digits: &[u8]| digits.len() <= super::most_digits(path);
            (path.ends_with(name) && rest.split(|byte| !byte.is_ascii_digit()).all(possible)).then(|| rest[1..].into())
        };
        let found = super::INPUT.with_borrow(|input| input.split(|&byte| byte == b'@').find_map(contents));
        found.ok_or(ErrorKind::NotFound.into())
    }

    pub fn read_to_string(path: impl AsRef<Path>) -> Result<String> {
        String::from_utf8(read(path)?).map_err(Error::other)
    }

    pub struct File(Cursor<Vec<u8>>);

    impl File {
        pub fn open(path: impl AsRef<Path>) -> Result<Self> {
            read(path).map(Cursor::new).map(Self)
        }
    }

    impl Read for File {
        fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
            self.0.read(buffer)
        }
    }

    impl AsRawFd for File {
        fn as_raw_fd(&self) -> RawFd {
            -1
        }
    }
}

pub mod sync {
    use std::marker::PhantomData;

    pub struct OnceLock<T>(PhantomData<T>);

    impl<T: 'static> OnceLock<T> {
        pub const fn new() -> Self {
            Self(PhantomData)
        }

        pub fn get(&self) -> Option<&T> {
            None
        }

        pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
            super::keep(make())
        }
    }
}
