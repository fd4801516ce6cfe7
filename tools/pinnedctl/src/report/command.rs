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

const STANDARD: &str = "-";

pub fn run(input: &Path, output: Option<&Path>) -> Result<()> {
    let piped = input == Path::new(STANDARD);
    let unreadable = || if piped { "cannot read standard input".into() } else { format!("cannot read {input:?}") };
    let file = if piped { duplicate(io::stdin()) } else { File::open(input) }.with_context(unreadable)?;
    ensure!(!file.is_terminal(), "{}: it is a terminal; name a dump, or pipe one in", unreadable());
    let source = file.metadata().with_context(unreadable)?;
    // A pipe or a descriptor has no folder to put the page in.
    let beside = (source.is_file() && !piped && follow_links(input).is_ok()).then(|| input.with_extension("html"));
    let output = output.or(beside.as_deref()).filter(|&output| output != Path::new(STANDARD));

    let target = output.map_or_else(|| duplicate(io::stdout())?.metadata(), Path::metadata);
    let same =
        target.is_ok_and(|target| target.is_file() && (target.dev(), target.ino()) == (source.dev(), source.ino()));
    ensure!(!same, "the page would overwrite the dump; name another file with -o");

    let page = page::render(&dump::read(&file).with_context(unreadable)?);
    let Some(output) = output else { return text::print(&page) };
    replace_file(output, |file| file.write_all(page.as_bytes())).with_context(|| format!("cannot write {output:?}"))?;
    let _ = writeln!(io::stderr(), "wrote {output:?}");
    Ok(())
}

fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}
