//! Amounts of memory, as people read and type them.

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Bytes(usize),
    /// A percentage of the memory that the process may use.
    Percent(f64),
}

impl Amount {
    /// Parses `8G`, `512MiB`, `1.5 gb`, `4096` or `40%`. Every unit is a power of 1024, as is usual for memory.
    pub fn parse(text: &str) -> Option<Self> {
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let (number, unit) = (number.parse::<f64>().ok()?, unit.trim_start().to_ascii_lowercase());
        let power = match unit.as_str() {
            "%" => return (number > 0.0 && number <= 100.0).then_some(Self::Percent(number)),
            "" | "b" => 0,
            _ => {
                let prefix = ["ib", "b", "i"].iter().find_map(|suffix| unit.strip_suffix(suffix)).unwrap_or(&unit);
                1 + ["k", "m", "g", "t"].iter().position(|known| *known == prefix)? as i32
            }
        };
        let bytes = number * 1024f64.powi(power);
        (bytes >= 1.0 && bytes < isize::MAX as f64 && (power > 0 || bytes.fract() == 0.0))
            .then_some(Self::Bytes(bytes as usize))
    }
}

pub fn round_down(bytes: usize, step: usize) -> usize {
    bytes - bytes % step
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_read_as_people_type_them() {
        let sizes = [
            ("8G", 8 * GIB),
            ("512MiB", 512 * MIB),
            ("1.5 gb", 3 * GIB / 2),
            ("2Gi", 2 * GIB),
            ("4096", 4096),
            (".5k", 512),
            ("1 B", 1),
            ("2T", 2 << 40),
        ];
        for (text, bytes) in sizes {
            assert_eq!(Amount::parse(text), Some(Amount::Bytes(bytes)), "{text}");
        }
        assert_eq!(Amount::parse("12.5 %"), Some(Amount::Percent(12.5)));
    }

    #[test]
    fn invalid_text_is_no_amount() {
        let texts = [
            "",
            "G",
            "-1G",
            "0",
            "0%",
            "101%",
            "1.5",
            "1..2G",
            "8 G B",
            "8Gbit",
            "8ib",
            "1e3",
            "inf",
            "1,5G",
            "99999999999T",
            "8é",
        ];
        for text in texts {
            assert_eq!(Amount::parse(text), None, "{text}");
        }
    }

    #[test]
    fn only_inexact_amounts_show_decimals() {
        let shown = [0, 1000, 64 * MIB, GIB + GIB / 2, 2 * MIB + 1].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["0 B", "1000 B", "64 MiB", "1.50 GiB", "2.00 MiB"]);
    }
}
