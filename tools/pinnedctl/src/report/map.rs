//! A pool's blocks laid end to end, in rows of a fixed number of cells.
//!
//! Each shade is a layer that a path cuts to shape. So the map stretches to any width, and its patterns do not.

use super::html::{bytes, each};
use super::legend::{SHADES, shade_of};
use pinned::internal::dump::{Block, State};
use std::ops::Range;

const COLUMNS: usize = 320;
/// The height of a row, and from one row to the next, in pixels.
const ROW: usize = 26;
const PITCH: usize = 30;
/// A shade that few cells have is at least this tall, so that one small block in quarantine shows among thousands.
const RARE_HEIGHT: usize = 4;
const RARE_CELLS: usize = 40;
/// A block of this many cells has an outline and a tooltip.
const OUTLINED: usize = 3;

type Cell = [f64; SHADES.len()];
type Heights = [usize; SHADES.len()];

/// `id` is unique in the page. `blocks` is not empty.
pub fn draw(id: usize, blocks: &[Block], max_rows: usize) -> String {
    let rows = (blocks.len() * (OUTLINED + 1)).div_ceil(COLUMNS).min(max_rows);
    let total: u64 = blocks.iter().map(|block| block.size).sum();
    let (cells, outlines) = lay_out(blocks, total, rows * COLUMNS);
    let is_rare = |shade: usize| cells.iter().filter(|cell| cell[shade] > 0.0).count() <= RARE_CELLS;
    let least = std::array::from_fn(|shade| if is_rare(shade) { RARE_HEIGHT } else { 1 });
    let heights: Vec<_> = cells.iter().map(|cell| stack(cell, least)).collect();
    let height = rows * PITCH - (PITCH - ROW);
    let scale = format!("scale({},{})", 1.0 / COLUMNS as f32, 1.0 / height as f32);
    let (mut layers, mut shapes) = (String::new(), String::new());
    for (index, shade) in SHADES.iter().enumerate().filter(|&(index, _)| heights.iter().any(|cell| cell[index] > 0)) {
        let (class, path) = (shade.class, shape(&heights, index));
        layers += &format!("<div class={class} style=\"clip-path:url(#{class}-{id})\"></div>");
        shapes += &format!(
            "<clipPath id={class}-{id} clipPathUnits=objectBoundingBox>\
             <path transform=\"{scale}\" d=\"{path}\"/></clipPath>"
        );
    }
    let scale = if rows == 1 {
        format!("The row is {}", bytes(total))
    } else {
        format!("Each row is {}", bytes(total / rows as u64))
    };
    let crowded = blocks.iter().any(|block| block.size < total / cells.len() as u64);
    let remark = if crowded {
        " Blocks that are too small to draw are stacked by their share, and rare kinds are enlarged."
    } else {
        ""
    };
    format!(
        "<figure><div class=map style=height:{height}px role=img aria-label=\"The pool's blocks by address\">{layers}\
         <svg viewBox=\"0 0 {COLUMNS} {height}\" preserveAspectRatio=none>{shapes}\n{outlines}</svg></div>\n\
         <figcaption>By address, without the gaps between regions. {scale}.{remark}</figcaption></figure>\n"
    )
}

/// Returns how much of each shade each cell holds, and the outlines of the wide blocks.
fn lay_out(blocks: &[Block], total: u64, count: usize) -> (Vec<Cell>, String) {
    let (mut cells, mut outlines, mut offset) = (vec![Cell::default(); count], String::new(), 0);
    let position = |offset: u64| offset as f64 / total as f64 * count as f64;
    for block in blocks {
        let (start, end, shade) = (position(offset), position(offset + block.size), shade_of(block.state));
        offset += block.size;
        let width = position(block.size);
        if width < 1.0 {
            cells[(start.midpoint(end) as usize).min(count - 1)][shade] += width;
            continue;
        }
        // Whole cells give a wide block straight edges.
        let span = start.round() as usize..end.round() as usize;
        cells[span.clone()].iter_mut().for_each(|cell| cell[shade] += 1.0);
        if span.len() >= OUTLINED {
            outlines += &outline(block, span);
        }
    }
    (cells, outlines)
}

/// Divides the height of a row among the shades of a cell.
fn stack(cell: &Cell, least: Heights) -> Heights {
    let sum: f64 = cell.iter().sum();
    let height = |shade: usize| least[shade].max((cell[shade] / sum * ROW as f64).round() as usize);
    let mut heights = std::array::from_fn(|shade| if cell[shade] > 0.0 { height(shade) } else { 0 });
    let stacked: usize = heights.iter().sum();
    if let Some(tallest) = heights.iter_mut().max().filter(|_| stacked > 0) {
        *tallest = *tallest + ROW - stacked;
    }
    heights
}

/// Returns the SVG path that a shade fills. The first shade is at the bottom of each cell.
fn shape(heights: &[Heights], shade: usize) -> String {
    let band = |cell: &Heights| (ROW - cell[..=shade].iter().sum::<usize>(), cell[shade]);
    let (mut path, mut first) = (String::new(), 0);
    for run in heights.chunks(COLUMNS).flat_map(|row| row.chunk_by(|left, right| band(left) == band(right))) {
        if let (top, height @ 1..) = band(&run[0]) {
            path += &rectangle(first..first + run.len(), top, height);
        }
        first += run.len();
    }
    path
}

/// `cells` lie in one row.
fn rectangle(cells: Range<usize>, top: usize, height: usize) -> String {
    let (x, y) = (cells.start % COLUMNS, cells.start / COLUMNS * PITCH + top);
    format!("M{x} {y}h{}v{height}H{x}z", cells.len())
}

fn outline(block: &Block, cells: Range<usize>) -> String {
    let in_row = |row| rectangle(cells.start.max(row * COLUMNS)..cells.end.min((row + 1) * COLUMNS), 0, ROW);
    let path = each(cells.start / COLUMNS..cells.end.div_ceil(COLUMNS), in_row);
    let requested = block.requested.unwrap_or(0);
    let remark = match block.state {
        State::InUse if requested < block.size => format!(", for a request of {}", bytes(requested)),
        State::Withheld => ", held back by the checking mode or a growth".into(),
        _ => String::new(),
    };
    let (name, size) = (SHADES[shade_of(block.state)].name, bytes(block.size));
    format!("<path d=\"{path}\"><title>{name}: {size} at {}{remark}</title></path>\n", block.address)
}
