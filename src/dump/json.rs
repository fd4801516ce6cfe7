//! Writes JSON that is all printable ASCII, in which every number is exact as a double.

use std::io::{Result, Write};

/// The largest of the integers that a double tells from its neighbours.
const LARGEST_NUMBER: u64 = (1 << 53) - 1;

pub enum Value<'a> {
    Null,
    Flag(bool),
    Number(u64),
    Address(usize),
    Text(&'a str),
}

impl From<bool> for Value<'_> {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

impl From<u64> for Value<'_> {
    fn from(number: u64) -> Self {
        Self::Number(number)
    }
}

impl From<usize> for Value<'_> {
    fn from(number: usize) -> Self {
        Self::Number(number as u64)
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

impl<T: Into<Self>> From<Option<T>> for Value<'_> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, T::into)
    }
}

/// An object whose fields are being written. Each field that holds others starts a line, as does each element.
pub struct Object<'a, W> {
    out: &'a mut W,
    depth: usize,
    empty: bool,
}

pub fn document<W: Write>(out: &mut W, fields: impl FnOnce(&mut Object<W>) -> Result<()>) -> Result<()> {
    Object::write(out, 0, fields)?;
    out.write_all(b"\n")
}

impl<W: Write> Object<'_, W> {
    fn write(out: &mut W, depth: usize, fields: impl FnOnce(&mut Object<W>) -> Result<()>) -> Result<()> {
        out.write_all(b"{")?;
        fields(&mut Object { out, depth, empty: true })?;
        out.write_all(b"}")
    }

    pub fn field<'v>(&mut self, name: &str, value: impl Into<Value<'v>>) -> Result<()> {
        self.name(name, false)?;
        match value.into() {
            Value::Null => write!(self.out, "null"),
            Value::Flag(flag) => write!(self.out, "{flag}"),
            Value::Number(number) => write!(self.out, "{}", number.min(LARGEST_NUMBER)),
            Value::Address(address) => write!(self.out, "\"{address:#x}\""),
            Value::Text(text) => self.text(text),
        }
    }

    pub fn object(&mut self, name: &str, fields: impl FnOnce(&mut Object<W>) -> Result<()>) -> Result<()> {
        self.name(name, true)?;
        Object::write(self.out, self.depth + 1, fields)
    }

    pub fn list<T>(
        &mut self,
        name: &str,
        items: &[T],
        fields: impl Fn(&mut Object<W>, &T) -> Result<()>,
    ) -> Result<()> {
        self.name(name, true)?;
        self.out.write_all(b"[")?;
        for (place, item) in items.iter().enumerate() {
            self.out.write_all(if place == 0 { b"" } else { b"," })?;
            self.new_line(self.depth + 2)?;
            Object::write(self.out, self.depth + 2, |object| fields(object, item))?;
        }
        self.out.write_all(b"]")
    }

    fn name(&mut self, name: &str, on_a_new_line: bool) -> Result<()> {
        self.out.write_all(if std::mem::take(&mut self.empty) { b"" } else { b"," })?;
        if on_a_new_line {
            self.new_line(self.depth + 1)?;
        }
        write!(self.out, "\"{name}\":")
    }

    fn new_line(&mut self, depth: usize) -> Result<()> {
        write!(self.out, "\n{:depth$}", "")
    }

    /// Escapes more than JSON asks for, so that the dump is as harmless in a terminal as inside a `<script>`.
    fn text(&mut self, text: &str) -> Result<()> {
        self.out.write_all(b"\"")?;
        for unit in text.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ b' '..=b'~') if !br#""\<>&"#.contains(&byte) => self.out.write_all(&[byte])?,
                _ => write!(self.out, "\\u{unit:04x}")?,
            }
        }
        self.out.write_all(b"\"")
    }
}
