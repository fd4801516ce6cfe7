//! From bytes to a dump that can be trusted, or to the reason why not.

use super::{Dump, check};
use crate::text;
use anyhow::{Context, Result, anyhow, bail, ensure};
use pinned::internal::Bytes;
use serde::Deserialize;
use std::fs::File;
use std::io::Read;

/// About three million blocks.
pub const LARGEST: Bytes = Bytes(256 << 20);
const NEWEST_VERSION: u64 = 1;
/// Version 1 nests five deep.
const DEEPEST: i64 = 32;

/// What every version has.
#[derive(Deserialize)]
struct Heading {
    format: Option<String>,
    version: Option<u64>,
}

pub fn read(file: &File) -> Result<Dump> {
    let (mut bytes, most) = (Vec::new(), LARGEST.0 as u64);
    let too_large = || format!("it is larger than {LARGEST}, the most that pinnedctl reads");
    ensure!(file.metadata()?.len() <= most, too_large());
    file.take(most + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= LARGEST.0, too_large());
    // It follows a byte order mark, which Windows adds on the way.
    parse(&encoding_rs::UTF_8.decode(&bytes).0)
}

fn parse(json: &str) -> Result<Dump> {
    ensure!(!json.trim().is_empty(), "it is empty");
    ensure!(json.trim_start().starts_with('{'), "it is not a dump: it does not start with {{");
    ensure!(depth(json) <= DEEPEST, "it is not a dump: it nests more than {DEEPEST} deep");
    let Heading { format, version } = serde_json::from_str(json).map_err(damaged)?;
    ensure!(format.as_deref() == Some("pinned-dump"), "it is not a dump: its format is not \"pinned-dump\"");
    match version {
        None | Some(0) => bail!("it is damaged: it has no version"),
        Some(1..=NEWEST_VERSION) => {}
        Some(newer) => {
            bail!("it has version {newer}, and this pinnedctl reads up to {NEWEST_VERSION}; use a newer one")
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

/// The parser has a limit of its own, but not in the fields that it skips.
fn depth(json: &str) -> i64 {
    let (mut bytes, mut in_string, mut depth, mut deepest) = (json.bytes(), false, 0, 0);
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) => (depth, deepest) = (depth + 1, deepest.max(depth + 1)),
            (b']' | b'}', false) => depth -= 1,
            _ => {}
        }
    }
    deepest
}
