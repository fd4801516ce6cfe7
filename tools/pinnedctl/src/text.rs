//! Words and numbers, as people read them.

use anyhow::{Context, Result};
use pinned::internal::dump::Pool;
use serde::Serialize;
use std::io::{ErrorKind, Write};

const WIDTH: usize = 100;

pub fn print(text: &str) -> Result<()> {
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        // A reader such as `head` has all that it wanted.
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Prints `value` as JSON, or as `in_words` has it.
pub fn print_as<T: Serialize>(json: bool, value: &T, in_words: impl FnOnce(&T) -> String) -> Result<()> {
    print(&if json { serde_json::to_string_pretty(value)? + "\n" } else { in_words(value) })
}

/// A heading over two columns, of which the second is wrapped. With no rows it is nothing.
pub fn section(heading: &str, rows: impl IntoIterator<Item = (String, String)>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let Some(indent) = rows.iter().map(|(name, _)| name.chars().count() + 3).max() else { return String::new() };
    let mut text = format!("\n{heading}\n");
    for (name, words) in rows {
        let mut line = format!("{:indent$}", format!("  {name}"));
        for (place, word) in words.split(' ').enumerate() {
            if place > 0 && line.chars().count() + word.chars().count() >= WIDTH {
                text += &(std::mem::replace(&mut line, " ".repeat(indent)) + "\n");
            }
            line = line + " " + word;
        }
        text += &(line + "\n");
    }
    text
}

/// Somebody else's text, cut short, with escapes for whatever is invisible or would steer a terminal or the direction
/// of the writing around it.
pub fn visible(text: &str, most_characters: usize) -> String {
    let end = text.char_indices().nth(most_characters).map_or(text.len(), |(at, _)| at);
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

/// A word of a format, such as `os_locked`, as the manual spells it.
pub fn spelled(word: &str) -> String {
    visible(word, 30).replace("os_", "OS-").replace('_', "-")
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
