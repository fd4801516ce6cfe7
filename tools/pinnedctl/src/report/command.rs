//! Reads the dump, and chooses where the page is written.

use super::page;
use crate::{dump, text};
use anyhow::{Context, Result, ensure};
use pinned::internal::{follow_links, replace_file};
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The path that names standard input or standard output.
const STANDARD: &str = "-";

pub fn run(input: &Path, output: Option<&Path>) -> Result<()> {
    let piped = input == Path::new(STANDARD);
    let unreadable = || if piped { "cannot read standard input".into() } else { format!("cannot read {input:?}") };
    let file = if piped { duplicate(io::stdin()) } else { File::open(input) }.with_context(unreadable)?;
    ensure!(!file.is_terminal(), "{}: it is a terminal; name a dump, or pipe one in", unreadable());
    let source = file.metadata().with_context(unreadable)?;
    let output = match output {
        Some(path) if path == Path::new(STANDARD) => None,
        Some(path) => Some(path.to_owned()),
        // A pipe or a descriptor has no directory to put the page in, so the page goes to standard output.
        None if piped || !source.is_file() || follow_links(input).is_err() => None,
        None => Some(input.with_extension("html")),
    };

    let target = match &output {
        Some(path) => path.metadata(),
        None => duplicate(io::stdout()).and_then(|stdout| stdout.metadata()),
    };
    let same =
        target.is_ok_and(|target| target.is_file() && (target.dev(), target.ino()) == (source.dev(), source.ino()));
    ensure!(!same, "the page would overwrite the dump; name another file with -o");

    let page = page::render(&dump::read(&file).with_context(unreadable)?);
    let Some(output) = output else { return text::print(&page) };
    replace_file(&output, |file| file.write_all(page.as_bytes()))
        .with_context(|| format!("cannot write {output:?}"))?;
    let _ = writeln!(io::stderr(), "wrote {output:?}");
    Ok(())
}

fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}
