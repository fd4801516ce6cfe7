//! The pieces that the page is put together from. Text from a dump enters only through [`word`] and [`name`].

use crate::text;
use pinned::internal::Bytes;
use pinned::internal::dump::Pool;

fn isolated(visible: &str) -> String {
    let escaped = visible.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;");
    format!("<bdi>{escaped}</bdi>")
}

/// A word of the format, such as `host_alloc`, or a later release's.
pub fn word(word: &str) -> String {
    isolated(&text::spelled(word))
}

pub fn name(pool: &Pool) -> String {
    isolated(&text::pool_label(pool))
}

pub fn each<T>(items: impl IntoIterator<Item = T>, draw: impl FnMut(T) -> String) -> String {
    items.into_iter().map(draw).collect()
}

/// The first cell of each row names it.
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

/// A size that no line break parts from its unit.
pub fn bytes(count: u64) -> String {
    Bytes(count as usize).to_string().replace(' ', "\u{a0}")
}

/// A size in a table, where a zero would only be clutter.
pub fn size(count: u64) -> String {
    if count == 0 { NOTHING.into() } else { bytes(count) }
}

pub const NOTHING: &str = "<span class=faint>–</span>";
