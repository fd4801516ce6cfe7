//! How a dump's JSON is encoded: as printable ASCII, with numbers that a double holds exactly.

use crate::base::units::KIB;
use serde::Serialize;
use serde_json::ser::{CharEscape, Formatter, Serializer};
use std::io::{BufWriter, Result, Write};

/// JavaScript's `Number.MAX_SAFE_INTEGER`. Larger numbers are clamped to it.
const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;

/// Streams `value` and a final newline to `out`, and flushes it. The only allocation is a buffer of fixed size.
pub fn write(value: &impl Serialize, out: impl Write) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 * KIB, out);
    let result = write_buffered(value, &mut out);
    // Dropping a `BufWriter` would retry a failed write.
    drop(out.into_parts());
    result
}

fn write_buffered(value: &impl Serialize, out: &mut impl Write) -> Result<()> {
    value.serialize(&mut Serializer::with_formatter(&mut *out, DumpFormatter { depth: 0 }))?;
    out.write_all(b"\n")?;
    out.flush()
}

/// Starts a line for each array element. Escapes more than JSON requires, so that a dump is safe to print in a
/// terminal and to embed in a `<script>`.
struct DumpFormatter {
    /// The number of open arrays.
    depth: usize,
}

impl Formatter for DumpFormatter {
    fn write_u64<W: Write + ?Sized>(&mut self, out: &mut W, number: u64) -> Result<()> {
        write!(out, "{}", number.min(MAX_SAFE_INTEGER))
    }

    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, text: &str) -> Result<()> {
        for unit in text.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ b' '..=b'~') if !b"<>&".contains(&byte) => out.write_all(&[byte])?,
                _ => write_escaped(out, unit)?,
            }
        }
        Ok(())
    }

    fn write_char_escape<W: Write + ?Sized>(&mut self, out: &mut W, escape: CharEscape) -> Result<()> {
        let byte = match escape {
            CharEscape::Quote => b'"',
            CharEscape::ReverseSolidus => b'\\',
            CharEscape::Solidus => b'/',
            CharEscape::Backspace => 0x08,
            CharEscape::FormFeed => 0x0c,
            CharEscape::LineFeed => b'\n',
            CharEscape::CarriageReturn => b'\r',
            CharEscape::Tab => b'\t',
            CharEscape::AsciiControl(byte) => byte,
        };
        write_escaped(out, byte.into())
    }

    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> Result<()> {
        self.depth += 1;
        out.write_all(b"[")
    }

    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> Result<()> {
        self.depth -= 1;
        out.write_all(b"]")
    }

    fn begin_array_value<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> Result<()> {
        let separator = if first { "" } else { "," };
        write!(out, "{separator}\n{:indent$}", "", indent = 2 * self.depth)
    }
}

fn write_escaped(out: &mut (impl Write + ?Sized), utf16_unit: u16) -> Result<()> {
    write!(out, "\\u{utf16_unit:04x}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::ErrorKind;

    #[test]
    fn any_string_becomes_printable_ascii_and_is_read_back_unchanged() {
        let text: String = ('\0'..='\u{2ff}').chain(['\u{2028}', '📌']).collect();
        let mut json = Vec::new();
        write(&text, &mut json).unwrap();
        assert_eq!(json.pop(), Some(b'\n'));
        assert!(json.iter().all(|byte| matches!(byte, b' '..=b'~') && !b"<>&".contains(byte)));
        assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), text);
    }

    /// Fails every write, and records its length.
    struct FullDisk(Vec<usize>);

    impl Write for FullDisk {
        fn write(&mut self, bytes: &[u8]) -> Result<usize> {
            self.0.push(bytes.len());
            Err(ErrorKind::StorageFull.into())
        }

        fn flush(&mut self) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_long_list_is_streamed_and_a_failed_write_is_not_retried() {
        let mut disk = FullDisk(Vec::new());
        assert_eq!(write(&vec![0u64; 100_000], &mut disk).unwrap_err().kind(), ErrorKind::StorageFull);
        assert!(matches!(disk.0[..], [len] if len <= 64 * KIB), "{:?}", disk.0);
    }
}
