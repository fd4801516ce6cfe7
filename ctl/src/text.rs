//! Words and numbers, as people read them.

use anyhow::{Context, Result};
use std::io::Write;

pub fn print(text: &str) -> Result<()> {
    let mut out = std::io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).context("cannot write to standard output")
}

/// Somebody else's text, cut short, with escapes for whatever is invisible or would steer a terminal or the direction
/// of the writing around it.
pub fn visible(text: &str, most_characters: usize) -> String {
    let end = text.char_indices().nth(most_characters).map_or(text.len(), |(at, _)| at);
    let shown = text[..end].escape_debug().to_string().replace("\\\"", "\"").replace("\\'", "'");
    if end < text.len() { shown + "…" } else { shown }
}

/// Such as `12,345`.
pub fn number(count: u64) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", number(count / 1000), count % 1000) }
}

/// Such as `1 block` or `2 blocks`.
pub fn counted(count: u64, thing: &str) -> String {
    format!("{} {thing}{}", number(count), if count == 1 { "" } else { "s" })
}

/// It says 0% and 100% only where they are exact.
pub fn percent(part: u64, whole: u64) -> String {
    match (100.0 * part as f64 / whole.max(1) as f64).round() {
        0.0 if part > 0 => "under 1%".into(),
        100.0 if part < whole => "over 99%".into(),
        share => format!("{share}%"),
    }
}
