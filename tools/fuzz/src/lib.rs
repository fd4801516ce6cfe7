//! What the fuzzers share: choices made from an input, and a check of what `pinnedctl` draws of a dump.

use std::fs::File;
use std::io::Seek;
use std::os::fd::FromRawFd;

/// Makes choices from the bytes of an input. Once they run out, each choice is the first.
pub struct Dice<'a>(pub &'a [u8]);

impl Dice<'_> {
    pub fn byte(&mut self) -> usize {
        self.0.split_off_first().map_or(0, |&byte| byte.into())
    }

    /// A number below `count`, from as few bytes as that takes.
    pub fn below(&mut self, count: usize) -> usize {
        let bytes = (usize::BITS - (count - 1).leading_zeros()).div_ceil(8);
        (0..bytes).fold(0, |number, _| number << 8 | self.byte()) % count
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// An empty file that has no name.
pub fn scratch_file() -> File {
    // SAFETY: the name is a C string.
    let fd = unsafe { libc::memfd_create(c"fuzz".as_ptr(), 0) };
    assert!(fd >= 0);
    // SAFETY: nothing else owns the descriptor.
    unsafe { File::from_raw_fd(fd) }
}

/// Does what `pinnedctl report` does, and checks the page. Returns the reason if the dump is refused.
pub fn report(mut file: File) -> Result<(), String> {
    file.rewind().unwrap();
    let dump = pinnedctl::dump::read(&file).map_err(|error| format!("{error:#}"))?;
    let page = pinnedctl::report::render(&dump);
    assert!(page.len() < 2 << 20, "the page has {} bytes", page.len());
    for quoted in page.split("<bdi>").skip(1) {
        let (quoted, _) = quoted.split_once("</bdi>").expect("a quotation ends");
        assert!(!quoted.contains(['<', '>', '"']) && !quoted.contains(char::is_control), "{quoted:?} is not escaped");
    }
    assert!(!page.contains("<script") && !page.contains(":NaN") && !page.contains(":inf"));
    Ok(())
}
