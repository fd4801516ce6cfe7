//! Formats text and numbers for people.

use anyhow::{Context, Result};
use pinned::internal::dump::Pool;
use serde::Serialize;
use std::io::{ErrorKind, Write};

const WIDTH: usize = 100;

pub fn print(text: &str) -> Result<()> {
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        // A reader such as `head` closes the pipe once it has enough.
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Prints `value` as JSON, or as the text that `to_text` returns.
pub fn print_as<T: Serialize>(json: bool, value: &T, to_text: impl FnOnce(&T) -> String) -> Result<()> {
    print(&if json { serde_json::to_string_pretty(value)? + "\n" } else { to_text(value) })
}

/// Formats a heading over two columns, of which the second is wrapped. Returns "" if there are no rows.
pub fn section(heading: &str, rows: impl IntoIterator<Item = (String, String)>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let Some(indent) = rows.iter().map(|(name, _)| name.chars().count() + 3).max() else { return String::new() };
    let mut text = format!("\n{heading}\n");
    for (name, words) in rows {
        let mut line = format!("{:indent$}", format!("  {name}"));
        for (index, word) in words.split(' ').enumerate() {
            if index > 0 && line.chars().count() + word.chars().count() >= WIDTH {
                text += &(std::mem::replace(&mut line, " ".repeat(indent)) + "\n");
            }
            line = line + " " + word;
        }
        text += &(line + "\n");
    }
    text
}

/// Truncates untrusted text, and escapes invisible characters, terminal controls and bidirectional overrides.
pub fn visible(text: &str, max_characters: usize) -> String {
    let end = text.char_indices().nth(max_characters).map_or(text.len(), |(at, _)| at);
    let shown = text[..end].escape_debug().to_string().replace("\\\"", "\"").replace("\\'", "'");
    if end < text.len() { shown + "…" } else { shown }
}

/// Returns the name to show for a pool. It is safe in a terminal, but is not escaped for HTML.
pub fn pool_label(pool: &Pool) -> String {
    match &pool.name {
        Some(name) if !name.trim().is_empty() => visible(name, 100),
        _ => format!("unnamed {}", pool.id),
    }
}

/// Spells an identifier as the manual does: `os_locked` becomes `OS-locked`.
pub fn spelled(word: &str) -> String {
    visible(word, 30).replace("os_", "OS-").replace('_', "-")
}

/// Formats a number such as `12,345`.
pub fn number(count: u64) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", number(count / 1000), count % 1000) }
}

/// Formats a count such as `1 block` or `2 blocks`.
pub fn counted(count: u64, thing: &str) -> String {
    format!("{} {thing}{}", number(count), if count == 1 { "" } else { "s" })
}

/// Formats a percentage. It is 0% or 100% only if that is exact.
pub fn percent(part: u64, whole: u64) -> String {
    match (100.0 * part as f64 / whole.max(1) as f64).round() {
        0.0 if part > 0 => "under 1%".into(),
        100.0 if part < whole => "over 99%".into(),
        share => format!("{share}%"),
    }
}
