//! The five shades that memory is drawn in. `style.css` gives each a colour and a pattern.

use super::html::{bytes, each};
use crate::text::percent;
use pinned::internal::dump::{State, Stats};

pub struct Shade {
    pub class: &'static str,
    pub name: &'static str,
    meaning: &'static str,
    pub of: fn(&Stats) -> u64,
}

pub const SHADES: [Shade; 5] = [
    Shade { class: "in-use", name: "In use", meaning: "Owned by callers", of: |stats| stats.in_use_bytes },
    Shade {
        class: "pending",
        name: "Waiting on the GPU",
        meaning: "Released, but a stream may still use it",
        of: |stats| stats.pending_bytes - stats.graph_bytes,
    },
    Shade {
        class: "graph",
        name: "In a graph",
        meaning: "Released, but a CUDA graph keeps it",
        of: |stats| stats.graph_bytes,
    },
    Shade {
        class: "quarantined",
        name: "Quarantined",
        meaning: "A use by the GPU cannot be tracked",
        of: |stats| stats.quarantined_bytes,
    },
    Shade { class: "cached", name: "Cached", meaning: "Idle, and kept for reuse", of: |stats| stats.cached_bytes },
];

/// Returns a state's index in [`SHADES`].
pub fn shade_of(state: State) -> usize {
    match state {
        State::InUse => 0,
        State::Pending => 1,
        State::Graph => 2,
        State::Quarantined => 3,
        State::Free | State::Withheld => 4,
    }
}

fn present(stats: &Stats) -> impl Iterator<Item = (&'static Shade, u64)> {
    SHADES.iter().map(|shade| (shade, (shade.of)(stats))).filter(|&(_, size)| size > 0)
}

/// Draws the held memory as one bar. The figures are always beside it, so it is hidden from screen readers.
pub fn bar(stats: &Stats) -> String {
    let part = |(shade, size): (&Shade, u64)| {
        format!("<i class={} style=flex-grow:{:.1}></i>", shade.class, 1000.0 * size as f64 / stats.held_bytes as f64)
    };
    format!("<div class=bar aria-hidden=true>{}</div>", each(present(stats), part))
}

/// Draws a legend of every shade, with its meaning.
pub fn full(stats: &Stats) -> String {
    let entry = |Shade { class, name, meaning, of }: &Shade| {
        let (size, share) = (bytes(of(stats)), percent(of(stats), stats.held_bytes));
        format!(
            "<div><dt><i class=\"swatch {class}\"></i>{name}</dt>\
             <dd><b>{size}</b> <span class=faint>{share}</span><small>{meaning}</small></dd></div>"
        )
    };
    format!("<dl class=\"figures legend\">{}</dl>\n", each(&SHADES, entry))
}

/// Draws a legend of only the shades that occur.
pub fn short(stats: &Stats) -> String {
    let entry = |(Shade { class, name, .. }, size): (&Shade, u64)| {
        format!("<li><i class=\"swatch {class}\"></i>{name} <b>{}</b></li>", bytes(size))
    };
    format!("<ul class=key>{}</ul>\n", each(present(stats), entry))
}
