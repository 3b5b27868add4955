//! The `tojson` filter of chat templates.

use std::io;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, State, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

const MAX_INDENT: usize = 64;

pub(super) fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Python's `json.dumps`. Jinja's own filter would escape HTML, and so give other tokens.
pub(super) fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(MAX_INDENT));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (&**comma, &**colon),
        _ => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    let sorts = options.get::<Option<bool>>("sort_keys")? == Some(true);
    options.assert_all_used()?;

    let dump = |value: &dyn Fn(&mut Serializer<Metered, Python>) -> serde_json::Result<()>| {
        let layout = Python { comma, colon, indent, is_ascii, depth: 0, is_empty: true };
        let mut serializer = Serializer::with_formatter(Metered(state, Vec::new()), layout);
        let written = value(&mut serializer);
        written.map_err(|error| {
            if error.is_io() { ErrorKind::OutOfFuel.into() } else { invalid(error) }
        })?;
        String::from_utf8(serializer.into_inner().1).map_err(invalid)
    };
    let text = dump(&|serializer| value.serialize(serializer))?;
    if !sorts {
        return Ok(text);
    }
    let mut sorted: serde_json::Value = text.parse().map_err(invalid)?;
    sorted.sort_all_objects();
    dump(&|serializer| sorted.serialize(serializer))
}

/// A list that holds another many times over is small until it is written out.
struct Metered<'a, 'template, 'env>(&'a State<'template, 'env>, Vec<u8>);

impl io::Write for Metered<'_, '_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.consume_fuel(1 + bytes.len() as u64 / 64).map_err(io::Error::other)?;
        self.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Python<'a> {
    comma: &'a str,
    colon: &'a str,
    indent: Option<usize>,
    is_ascii: bool,
    depth: usize,
    /// Of the innermost list or object, so far.
    is_empty: bool,
}

impl Python<'_> {
    fn open<W: io::Write + ?Sized>(&mut self, out: &mut W, bracket: &str) -> io::Result<()> {
        (self.depth, self.is_empty) = (self.depth + 1, true);
        out.write_all(bracket.as_bytes())
    }

    fn item<W: io::Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.is_empty = false;
        out.write_all(if first { b"" } else { self.comma.as_bytes() })?;
        self.break_line(out)
    }

    fn close<W: io::Write + ?Sized>(&mut self, out: &mut W, bracket: &str) -> io::Result<()> {
        self.depth -= 1;
        if !std::mem::take(&mut self.is_empty) {
            self.break_line(out)?;
        }
        out.write_all(bracket.as_bytes())
    }

    fn break_line<W: io::Write + ?Sized>(&self, out: &mut W) -> io::Result<()> {
        let spaces = self.indent.map(|width| " ".repeat(width * self.depth));
        spaces.map_or(Ok(()), |spaces| write!(out, "\n{spaces}"))
    }
}

impl Formatter for Python<'_> {
    fn begin_array<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, "[")
    }

    fn begin_object<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, "{")
    }

    fn end_array<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, "]")
    }

    fn end_object<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, "}")
    }

    fn begin_array_value<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.item(out, first)
    }

    fn begin_object_key<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.item(out, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.colon.as_bytes())
    }

    fn write_string_fragment<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if !self.is_ascii {
            return out.write_all(text.as_bytes());
        }
        text.encode_utf16().try_for_each(|unit| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => out.write_all(&[byte]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }
}
