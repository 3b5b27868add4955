//! Universal newlines, as Python reads text files.

use std::io::{self, Read};

/// Turns `\r\n` and `\r` into `\n`.
pub(super) struct UnixNewlines<R> {
    inner: R,
    after_return: bool,
}

impl<R> UnixNewlines<R> {
    pub(super) fn new(inner: R) -> Self {
        Self { inner, after_return: false }
    }
}

impl<R: Read> Read for UnixNewlines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.inner.read(buffer)?;
            if !self.after_return && !buffer[..read].contains(&b'\r') {
                return Ok(read);
            }
            let mut kept = 0;
            for position in 0..read {
                let byte = buffer[position];
                if !(self.after_return && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
                self.after_return = byte == b'\r';
            }
            // Keeping nothing of a read that gave something is not the end of the file.
            if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_end_divided_between_reads_is_one_newline() {
        let reads = b"a\r".chain(&b"\n"[..]).chain(&b"\nb\rc\r\n"[..]);
        let mut text = String::new();
        UnixNewlines::new(reads).read_to_string(&mut text).unwrap();
        assert_eq!(text, "a\n\nb\nc\n");
    }
}
