//! Amounts of memory, as people read them.

#![forbid(unsafe_code)]

use std::fmt;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// Displays as `212 MiB` or `1.50 GiB`.
#[derive(Clone, Copy)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1 << 40, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")];
        match units.into_iter().find(|&(unit, _)| self.0 >= unit) {
            None => write!(f, "{} B", self.0),
            Some((unit, name)) if self.0.is_multiple_of(unit) => write!(f, "{} {name}", self.0 / unit),
            Some((unit, name)) => write!(f, "{:.2} {name}", self.0 as f64 / unit as f64),
        }
    }
}

pub fn round_down(bytes: usize, step: usize) -> usize {
    bytes - bytes % step
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_inexact_amounts_show_decimals() {
        let shown = [0, 1000, 64 * MIB, GIB + GIB / 2, 2 * MIB + 1].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["0 B", "1000 B", "64 MiB", "1.50 GiB", "2.00 MiB"]);
    }
}
