//! The page's HTML building blocks. Text from a dump enters only through [`word`] and [`name`].

use crate::text;
use pinned::internal::Bytes;
use pinned::internal::dump::Pool;

fn isolated(visible: &str) -> String {
    let escaped = visible.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;");
    format!("<bdi>{escaped}</bdi>")
}

/// Escapes a word of the dump, such as `host_alloc`. It may be one that only a later release knows.
pub fn word(word: &str) -> String {
    isolated(&text::spelled(word))
}

pub fn name(pool: &Pool) -> String {
    isolated(&text::pool_label(pool))
}

pub fn each<T>(items: impl IntoIterator<Item = T>, draw: impl FnMut(T) -> String) -> String {
    items.into_iter().map(draw).collect()
}

/// Draws a table. The first cell of each row is its header.
pub fn table(class: &str, headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let head = each(headings, |heading| format!("<th scope=col>{heading}</th>"));
    let body = each(rows, |cells| {
        format!("<tr><th scope=row>{}</th>{}</tr>\n", cells[0], each(&cells[1..], |cell| format!("<td>{cell}</td>")))
    });
    format!(
        "<div class=scroll tabindex=0><table class={class}><thead><tr>{head}</tr></thead>\n\
         <tbody>{body}</tbody></table></div>\n"
    )
}

/// Figures, each with its name and a remark.
pub fn figures(figures: impl IntoIterator<Item = (&'static str, String, String)>) -> String {
    let figure =
        |(name, value, remark)| format!("<div><dt>{name}</dt><dd><b>{value}</b><small>{remark}</small></dd></div>");
    format!("<dl class=figures>{}</dl>\n", each(figures, figure))
}

/// Formats a size with a non-breaking space before its unit.
pub fn bytes(count: u64) -> String {
    Bytes(count as usize).to_string().replace(' ', "\u{a0}")
}

/// Formats a size for a table, with a dash for zero.
pub fn size(count: u64) -> String {
    if count == 0 { NOTHING.into() } else { bytes(count) }
}

pub const NOTHING: &str = "<span class=faint>–</span>";
