//! Follows a byte-order mark. The usual decoders replace broken UTF-16 without a word.

use std::io::{self, Cursor, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

const PIECE: usize = 32 << 10;

/// The text of `raw` as UTF-8, less its mark. Bad UTF-8 passes through.
pub(super) fn as_utf8<'a>(mut raw: impl Read + Send + 'a) -> io::Result<Box<dyn Read + Send + 'a>> {
    let mut start = Vec::new();
    raw.by_ref().take(3).read_to_end(&mut start)?;
    let (encoding, mark) = Encoding::for_bom(&start).unwrap_or((UTF_8, 0));
    let raw = Cursor::new(start.split_off(mark)).chain(raw);
    if encoding == UTF_8 {
        return Ok(Box::new(raw));
    }
    let decoder = Some(encoding.new_decoder_without_bom_handling());
    Ok(Box::new(Utf16 { raw, decoder, decoded: Cursor::default(), line: 1 }))
}

struct Utf16<R> {
    raw: R,
    /// Until the end of the text, or a fault.
    decoder: Option<Decoder>,
    decoded: Cursor<String>,
    line: usize,
}

impl<R: Read> Read for Utf16<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.decoded.position() == self.decoded.get_ref().len() as u64
            && let Some(mut decoder) = self.decoder.take()
        {
            let (mut piece, mut text) = (Vec::new(), String::with_capacity(2 * PIECE));
            let is_last = self.raw.by_ref().take(PIECE as u64).read_to_end(&mut piece)? < PIECE;
            let (outcome, _) =
                decoder.decode_to_string_without_replacement(&piece, &mut text, is_last);
            self.line += text.matches('\n').count();
            if outcome != DecoderResult::InputEmpty {
                let fault = format!("line {} has half of a UTF-16 character", self.line);
                return Err(io::Error::new(io::ErrorKind::InvalidData, fault));
            }
            (self.decoder, self.decoded) = ((!is_last).then_some(decoder), Cursor::new(text));
        }
        self.decoded.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_may_span_two_pieces_but_may_not_lack_a_half() {
        let text = "語😀\n".repeat(PIECE);
        let marked = format!("\u{feff}ab{text}");
        let bytes: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let decode = |bytes: &[u8]| io::read_to_string(as_utf8(bytes)?);
        assert!(decode(&bytes).unwrap() == format!("ab{text}"));
        for cut in [1, 4] {
            let fault = decode(&bytes[..bytes.len() - cut]).unwrap_err().to_string();
            assert_eq!(fault, format!("line {PIECE} has half of a UTF-16 character"));
        }
    }
}
