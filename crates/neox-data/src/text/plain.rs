//! Plain text, cut into documents.
//!
//! The split is by documents, so a file kept whole could give nothing to validation or test.
//! Documents are also shuffled, so every cut costs context. Pieces are therefore as long as they
//! can be while there are still enough of them.

use std::io::{self, Read};

use super::decoding::{count_lines, open_decoded};
use super::record::{Content, Record};
use super::source::{Format, Source};
use crate::{Error, Result};

/// The default split gives one document in a thousand to the test set.
const PIECES_WANTED: u64 = 1000;
/// Below this, context matters more than a test set.
const MIN_PIECE_LEN: u64 = 512;
/// Longer than usual sequences, and little memory for a worker.
const MAX_PIECE_LEN: u64 = 64 << 10;

/// The most bytes in a piece, given all the plain text among `sources`.
pub(super) fn piece_len(sources: &[Source]) -> Result<usize> {
    // Decoded text is measured, not files, so that line ends and encoding do not move the cuts.
    let mut total = 0;
    for source in sources.iter().filter(|source| source.format == Format::Plain) {
        let mut text = open_decoded(&source.path)?.take(PIECES_WANTED * MAX_PIECE_LEN - total);
        total += io::copy(&mut text, &mut io::sink()).map_err(Error::reading(&source.path))?;
    }
    Ok((total / PIECES_WANTED).max(MIN_PIECE_LEN) as usize)
}

/// `text` in pieces of at most `piece_len` bytes, with nothing left out.
pub(super) fn pieces<'a>(
    source: &'a Source,
    mut text: impl Read,
    piece_len: usize,
) -> impl Iterator<Item = Result<Record<'a>>> {
    let mut pending = Vec::new();
    let mut next_line = 1;
    std::iter::from_fn(move || {
        let missing = piece_len + 1 - pending.len();
        if let Err(error) = text.by_ref().take(missing as u64).read_to_end(&mut pending) {
            return Some(Err(Error::reading(&source.path)(error)));
        }
        let end = if pending.len() > piece_len { best_cut(&pending) } else { pending.len() };
        let bytes: Vec<u8> = pending.drain(..end).collect();
        let line = next_line;
        next_line += count_lines(&bytes);
        (end > 0).then_some(Ok(Record { source, line, content: Content::Piece(bytes) }))
    })
}

/// The last cut of the best kind in the second half of `window`, before its last byte.
fn best_cut(window: &[u8]) -> usize {
    type Kind = fn(before: &[u8], after: &[u8]) -> bool;
    let kinds: [Kind; 4] = [
        |before, _| before.ends_with(b"\n\n"),
        |before, _| before.ends_with(b"\n"),
        // Before the space, since tokenizers join it to the word that follows.
        |_, after| after[0] == b' ',
        |_, after| !is_continuation_byte(after[0]),
    ];
    let last = window.len() - 1;
    let last_cut =
        |kind: Kind| (last / 2..=last).rev().find(|&cut| kind(&window[..cut], &window[cut..]));
    // Only bytes that are not UTF-8 have no cut at all, and they are refused later.
    kinds.into_iter().find_map(last_cut).unwrap_or(last)
}

fn is_continuation_byte(byte: u8) -> bool {
    byte & 0b1100_0000 == 0b1000_0000
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(text: &str, piece_len: usize) -> Vec<String> {
        pieces(&Source::default(), text.as_bytes(), piece_len)
            .map(|piece| match piece.unwrap().content {
                Content::Piece(bytes) => String::from_utf8(bytes).unwrap(),
                _ => panic!("plain text gives pieces"),
            })
            .collect()
    }

    #[test]
    fn cuts_prefer_paragraphs_then_lines_then_words_then_characters() {
        assert_eq!(cut("aaaaa\n\nb\nc dddd", 12), ["aaaaa\n\n", "b\nc dddd"]);
        assert_eq!(cut("aaaaaaa\nb c dddd", 12), ["aaaaaaa\n", "b c dddd"]);
        assert_eq!(cut("aaaaaaaa bbbbbbb", 12), ["aaaaaaaa", " bbbbbbb"]);
        assert_eq!(cut("a日本語日本語", 12), ["a日本語", "日本語"]);
    }

    #[test]
    fn an_early_paragraph_break_does_not_make_a_short_piece() {
        assert_eq!(cut("a\n\nbbbbbb\ncccccc", 12), ["a\n\nbbbbbb\n", "cccccc"]);
    }

    #[test]
    fn text_that_fits_stays_whole() {
        assert_eq!(cut("aaaaaaa\n\nbbb", 12), ["aaaaaaa\n\nbbb"]);
        assert!(cut("", 12).is_empty());
    }
}
