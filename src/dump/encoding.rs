//! How a dump's JSON is encoded: as printable ASCII, with numbers that a double holds exactly.
//!
//! `serde_json` would do it, but as a dependency it breaks type inference in programs that use this crate.

use crate::base::units::KIB;
use serde::ser::{self, Impossible, Serialize, SerializeSeq, SerializeStruct, Serializer};
use std::fmt::{self, Display};
use std::io::{self, BufWriter, Write};

/// JavaScript's `Number.MAX_SAFE_INTEGER`. Larger numbers are clamped to it.
const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;

/// Streams `value` and a final newline to `out`, and flushes it. The only allocation is a buffer of fixed size.
pub fn write(value: &impl Serialize, out: impl Write) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 * KIB, out);
    let result = write_buffered(value, &mut out);
    // Dropping a `BufWriter` would retry a failed write.
    drop(out.into_parts());
    result
}

fn write_buffered(value: &impl Serialize, out: &mut impl Write) -> io::Result<()> {
    value.serialize(&mut Encoder { out: &mut *out, depth: 0, is_first: true }).map_err(|Error(cause)| cause)?;
    out.write_all(b"\n")?;
    out.flush()
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Error(#[from] io::Error);

impl ser::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self(io::Error::other(message.to_string()))
    }
}

type Result<T = ()> = std::result::Result<T, Error>;
type Unused = Impossible<(), Error>;

/// Serializes the types that the schema uses, and starts a line for each array element.
struct Encoder<W> {
    out: W,
    /// The number of open arrays.
    depth: usize,
    /// Whether the innermost open array or object is still empty.
    is_first: bool,
}

impl<W: Write> Encoder<W> {
    fn put(&mut self, text: &str) -> Result {
        Ok(self.out.write_all(text.as_bytes())?)
    }

    fn open(&mut self, bracket: &str) -> Result<&mut Self> {
        self.put(bracket)?;
        self.is_first = true;
        Ok(self)
    }

    fn separate(&mut self) -> Result {
        if std::mem::take(&mut self.is_first) { Ok(()) } else { self.put(",") }
    }

    fn close(&mut self, bracket: &str) -> Result {
        self.is_first = false;
        self.put(bracket)
    }
}

/// Writes the inside of a JSON string. It escapes more than JSON requires, so that a dump is safe to print in a
/// terminal and to embed in a `<script>`.
struct Escaped<T>(T);

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::write(&mut Escaped(f), format_args!("{}", self.0))
    }
}

impl fmt::Write for Escaped<&mut fmt::Formatter<'_>> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for unit in text.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ b' '..=b'~') if !br#""\<>&"#.contains(&byte) => self.0.write_char(byte.into())?,
                _ => write!(self.0, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }
}

/// Implements methods of [`Serializer`] for types that no dump holds.
macro_rules! refuse {
    ($($method:ident $(<$value:ident>)? ($($argument:ty),*) -> $output:ty;)*) => {$(
        fn $method $(<$value: Serialize + ?Sized>)? (self, $(_: $argument),*) -> Result<$output> {
            Err(ser::Error::custom(concat!("the dump's encoder lacks ", stringify!($method))))
        }
    )*};
}

impl<W: Write> Serializer for &mut Encoder<W> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeStruct = Self;
    type SerializeTuple = Unused;
    type SerializeTupleStruct = Unused;
    type SerializeTupleVariant = Unused;
    type SerializeMap = Unused;
    type SerializeStructVariant = Unused;

    fn serialize_bool(self, value: bool) -> Result {
        Ok(write!(self.out, "{value}")?)
    }

    fn serialize_u64(self, number: u64) -> Result {
        Ok(write!(self.out, "{}", number.min(MAX_SAFE_INTEGER))?)
    }

    fn serialize_str(self, text: &str) -> Result {
        self.collect_str(text)
    }

    fn collect_str<T: Display + ?Sized>(self, text: &T) -> Result {
        Ok(write!(self.out, "\"{}\"", Escaped(text))?)
    }

    fn serialize_none(self) -> Result {
        self.put("null")
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        value.serialize(self)
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Result {
        self.collect_str(variant)
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self> {
        self.depth += 1;
        self.open("[")
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Self> {
        self.open("{")
    }

    refuse! {
        serialize_i8(i8) -> ();
        serialize_i16(i16) -> ();
        serialize_i32(i32) -> ();
        serialize_i64(i64) -> ();
        serialize_u8(u8) -> ();
        serialize_u16(u16) -> ();
        serialize_u32(u32) -> ();
        serialize_f32(f32) -> ();
        serialize_f64(f64) -> ();
        serialize_char(char) -> ();
        serialize_bytes(&[u8]) -> ();
        serialize_unit() -> ();
        serialize_unit_struct(&str) -> ();
        serialize_newtype_struct<T>(&str, &T) -> ();
        serialize_newtype_variant<T>(&str, u32, &str, &T) -> ();
        serialize_tuple(usize) -> Unused;
        serialize_tuple_struct(&str, usize) -> Unused;
        serialize_tuple_variant(&str, u32, &str, usize) -> Unused;
        serialize_map(Option<usize>) -> Unused;
        serialize_struct_variant(&str, u32, &str, usize) -> Unused;
    }
}

impl<W: Write> SerializeSeq for &mut Encoder<W> {
    type Ok = ();
    type Error = Error;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        self.separate()?;
        write!(self.out, "\n{:indent$}", "", indent = 2 * self.depth)?;
        value.serialize(&mut **self)
    }

    fn end(self) -> Result {
        self.depth -= 1;
        self.close("]")
    }
}

impl<W: Write> SerializeStruct for &mut Encoder<W> {
    type Ok = ();
    type Error = Error;

    fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result {
        self.separate()?;
        // The name is a Rust identifier, and so needs no escapes.
        for text in ["\"", name, "\":"] {
            self.put(text)?;
        }
        value.serialize(&mut **self)
    }

    fn end(self) -> Result {
        self.close("}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dump::schema::Dump;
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

    #[test]
    fn every_type_of_the_schema_is_encoded_as_serde_json_would() {
        let dump: Dump = serde_json::from_str(include_str!("../../c_tests/fixtures/dump-v1.json")).unwrap();
        let mut json = Vec::new();
        write(&dump, &mut json).unwrap();
        assert_eq!(serde_json::from_slice::<serde_json::Value>(&json).unwrap(), serde_json::to_value(dump).unwrap());
    }

    #[test]
    fn each_element_starts_a_line_and_a_large_number_is_clamped() {
        let mut json = Vec::new();
        write(&vec![vec![], vec![Some(u64::MAX), None]], &mut json).unwrap();
        assert_eq!(String::from_utf8(json).unwrap(), "[\n  [],\n  [\n    9007199254740991,\n    null]]\n");
        assert!(write(&0.5, io::sink()).unwrap_err().to_string().contains("serialize_f64"));
    }

    /// Fails every write, and records its length.
    struct FullDisk(Vec<usize>);

    impl Write for FullDisk {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.push(bytes.len());
            Err(ErrorKind::StorageFull.into())
        }

        fn flush(&mut self) -> io::Result<()> {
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
