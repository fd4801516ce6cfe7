//! Parses untrusted bytes into a validated dump.

use super::check;
use crate::text;
use anyhow::{Context, Result, anyhow, bail, ensure};
use pinned::internal::Bytes;
use pinned::internal::dump::{Dump, FORMAT, VERSION};
use serde::Deserialize;
use std::fs::File;
use std::io::Read;

/// About three million blocks.
pub const MAX_SIZE: Bytes = Bytes(256 << 20);
/// Version 1 nests five deep.
const MAX_DEPTH: i64 = 32;

/// The fields that every version has. They are read first, because a newer version may not fit the schema.
#[derive(Deserialize)]
struct Header {
    format: Option<String>,
    version: Option<u64>,
}

/// Reads a dump of up to [`MAX_SIZE`] from a file or a pipe, and [`parse`]s it.
pub fn read(file: &File) -> Result<Dump> {
    let (mut bytes, limit) = (Vec::new(), MAX_SIZE.0 as u64);
    let too_large = || format!("it is larger than {MAX_SIZE}, the most that pinnedctl reads");
    ensure!(file.metadata()?.len() <= limit, too_large());
    file.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_SIZE.0, too_large());
    parse(&bytes)
}

/// Parses a dump, and checks its ranges and sums. An error is one line that is safe to print in a terminal.
pub fn parse(bytes: &[u8]) -> Result<Dump> {
    // A byte order mark selects the encoding. Windows tools add one, and may convert the text to UTF-16.
    let (json, ..) = encoding_rs::UTF_8.decode(bytes);
    let json = json.as_ref();
    ensure!(!json.trim().is_empty(), "it is empty");
    ensure!(json.trim_start().starts_with('{'), "it is not a dump: it does not start with {{");
    ensure!(depth(json) <= MAX_DEPTH, "it is not a dump: it nests more than {MAX_DEPTH} deep");
    let Header { format, version } = serde_json::from_str(json).map_err(damaged)?;
    ensure!(format.as_deref() == Some(FORMAT), "it is not a dump: its format is not {FORMAT:?}");
    match version {
        None | Some(0) => bail!("it is damaged: it has no version"),
        Some(1..=VERSION) => {}
        Some(newer) => {
            bail!("it has version {newer}, and this pinnedctl reads up to {VERSION}; use a newer one")
        }
    }
    let dump = serde_json::from_str(json).map_err(damaged)?;
    check::dump(&dump).context("it is damaged")?;
    Ok(dump)
}

fn damaged(error: serde_json::Error) -> anyhow::Error {
    let (message, place) = (error.to_string(), format!(" at line {} column {}", error.line(), error.column()));
    if error.is_eof() {
        return anyhow!("it is cut short{place}");
    }
    // The message can quote the file.
    anyhow!("it is damaged{place}: {}", text::visible(message.trim_end_matches(&place), 200))
}

/// Returns the deepest nesting in `json`. serde_json's own limit does not apply to the fields that it skips.
fn depth(json: &str) -> i64 {
    let (mut bytes, mut in_string, mut depth, mut deepest) = (json.bytes(), false, 0, 0);
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) => {
                depth += 1;
                deepest = deepest.max(depth);
            }
            (b']' | b'}', false) => depth -= 1,
            _ => {}
        }
    }
    deepest
}
