//! The rows of a table, as cells.
//!
//! `csv::Reader` makes something of any quote, so that a stray one swallows rows, and does not say
//! which cells were quoted. Its parser, `csv_core`, shows the bytes that each cell came from.

use std::io::{self, BufRead};
use std::path::Path;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder, Terminator};

use crate::text::decoding::{MAX_RECORD_LEN, checked_as, count_lines};
use crate::{Error, Result};

/// How a spreadsheet is told to save a table that is read.
pub(super) const FORMAT: &str = "\"CSV UTF-8\"";
/// The separator of a table of one column. No text has it.
pub(super) const NO_SEPARATOR: u8 = 0;
/// Four times what a spreadsheet has.
const MAX_CELLS: usize = 1 << 16;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) struct Cell {
    /// What is between its quotes, or else all of it, with any spaces around it.
    pub text: String,
    pub is_quoted: bool,
}

pub(super) struct Row {
    /// The line that it starts on.
    pub line: u64,
    pub cells: Vec<Cell>,
}

impl Cell {
    pub(super) fn is_filled(&self) -> bool {
        !self.text.trim().is_empty()
    }
}

impl Row {
    pub(super) fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| cell.is_filled()).count()
    }
}

/// The rows that are not empty. Nothing may be read after an error.
pub(super) struct Rows<'a, R> {
    text: R,
    path: &'a Path,
    parser: Reader,
    separator: u8,
    line: u64,
    /// The bytes that the current row may still take.
    room: usize,
}

impl<'a, R: BufRead> Rows<'a, R> {
    /// The rows from `line` on, of `text` with `\n` line ends.
    pub(super) fn new(mut text: R, path: &'a Path, separator: u8, line: u64) -> Result<Self> {
        for _ in 1..line {
            text.skip_until(b'\n').map_err(Error::reading(path))?;
        }
        let parser =
            ReaderBuilder::new().delimiter(separator).terminator(Terminator::Any(b'\n')).build();
        Ok(Self { text, path, parser, separator, line, room: 0 })
    }

    /// The line that the next row starts on, or the row at fault did.
    pub(super) fn line(&self) -> u64 {
        self.line
    }

    fn next_row(&mut self) -> Result<Option<Row>> {
        let failed = Error::reading(self.path);
        loop {
            self.room = MAX_RECORD_LEN;
            // Any row may have started a file of its own, before `cat` joined them.
            if self.text.fill_buf().map_err(&failed)?.starts_with(BYTE_ORDER_MARK) {
                self.text.consume(BYTE_ORDER_MARK.len());
            }
            let spaces = self.take_spaces().map_err(&failed)?;
            match self.peek().map_err(&failed)? {
                None => return Ok(None),
                Some(b'\n') => {
                    self.text.consume(1);
                    self.line += 1;
                }
                Some(_) => match self.row(spaces)? {
                    row if row.cells.iter().any(Cell::is_filled) => return Ok(Some(row)),
                    _ => {}
                },
            }
        }
    }

    fn row(&mut self, mut spaces: Vec<u8>) -> Result<Row> {
        let (mut cells, mut line) = (Vec::new(), self.line);
        loop {
            let (cell, is_last) = self.cell(spaces, line)?;
            line += count_lines(cell.text.as_bytes());
            cells.push(cell);
            if is_last {
                return Ok(Row { line: std::mem::replace(&mut self.line, line + 1), cells });
            }
            if cells.len() == MAX_CELLS {
                let cause = format!("the row has over {MAX_CELLS} cells");
                return Err(Error::line(self.path, self.line, cause));
            }
            spaces = self.take_spaces().map_err(Error::reading(self.path))?;
        }
    }

    /// The cell that starts on `line` with `spaces`, and whether it ends its row.
    fn cell(&mut self, spaces: Vec<u8>, line: u64) -> Result<(Cell, bool)> {
        let failed = Error::reading(self.path);
        let is_quoted = self.peek().map_err(&failed)? == Some(b'"');
        let (mut bytes, mut raw) = (if is_quoted { Vec::new() } else { spaces }, Vec::new());
        let mut buffer = [0; 512];
        let is_last = loop {
            let input = self.text.fill_buf().map_err(&failed)?;
            let (outcome, read, written) = self.parser.read_field(input, &mut buffer);
            bytes.extend(&buffer[..written]);
            if is_quoted {
                let has_ended = matches!(outcome, ReadFieldResult::Field { .. });
                raw.extend(&input[..read.saturating_sub(has_ended.into())]);
            }
            self.text.consume(read);
            self.room = self.room.checked_sub(read).ok_or_else(|| {
                let hint = if is_quoted { "; is a quote here never closed?" } else { "" };
                let cause = format!("the row is over {} MiB{hint}", MAX_RECORD_LEN >> 20);
                Error::line(self.path, line, cause)
            })?;
            match outcome {
                ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
                ReadFieldResult::Field { record_end } => break record_end,
                ReadFieldResult::End => break true,
            }
        };
        let mut text = checked_as(&bytes, self.path, line, FORMAT)?.to_owned();
        if is_quoted {
            text.truncate(text.len() - self.spaces_after_quote(&raw, line)?);
        }
        Ok((Cell { text, is_quoted }, is_last))
    }

    /// Checks that only spaces follow the closing quote of the cell `raw`, and counts them.
    fn spaces_after_quote(&self, raw: &[u8], line: u64) -> Result<usize> {
        let mut quotes = (1..raw.len()).filter(|&at| raw[at] == b'"');
        let closing = loop {
            match quotes.next() {
                Some(at) if raw.get(at + 1) == Some(&b'"') => quotes.next(),
                closing => break closing,
            };
        };
        let fault = match closing.map(|at| raw.split_at(at + 1)) {
            Some((_, rest)) if rest.trim_ascii().is_empty() => return Ok(rest.len()),
            Some((quoted, _)) => match count_lines(quoted) {
                0 => "a cell starts with a quote, but goes on after the next one".to_owned(),
                more => format!(
                    "a cell starts with a quote, and the next one is inside a text on line {}",
                    line + more
                ),
            },
            None => "a cell starts with a quote that is never closed".to_owned(),
        };
        Err(Error::line(self.path, line, format!("{fault}; {}", quoting_advice(self.separator))))
    }

    /// Spaces may come before a quote, as in `a, "b, c"`, where the parser would not see it.
    fn take_spaces(&mut self) -> io::Result<Vec<u8>> {
        let mut spaces = Vec::new();
        while let Some(space @ (b' ' | b'\t')) = self.peek()?
            && space != self.separator
            && self.room > 0
        {
            spaces.push(space);
            self.text.consume(1);
            self.room -= 1;
        }
        Ok(spaces)
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        Ok(self.text.fill_buf()?.first().copied())
    }
}

impl<R: BufRead> Iterator for Rows<'_, R> {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_row().transpose()
    }
}

/// What to do about a quote that is part of a text.
pub(super) fn quoting_advice(separator: u8) -> &'static str {
    match separator {
        b'\t' => {
            "if this file's quotes are all part of its text, convert it, as pandas does with \
             read_csv(FILE, sep=\"\\t\", quoting=3).to_csv(NEW)"
        }
        _ => {
            "to keep a quote in a text, double it and quote the whole cell: \"\"\"So,\"\" I said\""
        }
    }
}
