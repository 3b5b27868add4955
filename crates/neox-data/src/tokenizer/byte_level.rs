//! GPT-2's splitting of a word for the merges, without the offsets that the library tracks.

use regex::Regex;
use tokenizers::Model;
use unicode_normalization_alignments::{IsNormalized, is_nfc_quick};

/// GPT-2's pattern, less the look-ahead with which whitespace leaves its last character.
const PIECE: &str = r"^(?:'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+)";

/// A shorter way through a byte-level pipeline, for text that its other steps would not touch.
pub(super) struct ByteLevel<'a> {
    pipeline: &'a tokenizers::Tokenizer,
    piece: Regex,
    /// Absent if there are no added tokens.
    added_token: Option<Regex>,
    alphabet: [char; 256],
}

impl<'a> ByteLevel<'a> {
    /// `None` if the added tokens cannot be searched for here.
    pub(super) fn new(pipeline: &'a tokenizers::Tokenizer) -> Option<Self> {
        let added = pipeline.get_added_tokens_decoder();
        let escaped = |content: &str| is_composed(content).then(|| regex::escape(content));
        let added: Vec<_> =
            added.values().map(|token| escaped(&token.content)).collect::<Option<_>>()?;
        let added_token =
            (!added.is_empty()).then(|| Regex::new(&added.join("|"))).transpose().ok()?;

        let piece = Regex::new(PIECE).expect("the pattern is well formed");
        Some(Self { pipeline, piece, added_token, alphabet: alphabet() })
    }

    /// The ids of `text`, or `None` if it needs the whole pipeline, even to report an error.
    pub(super) fn encode(&self, mut text: &str) -> Option<Vec<u32>> {
        if !is_composed(text) || self.added_token.as_ref().is_some_and(|added| added.is_match(text))
        {
            return None;
        }
        let (mut ids, mut spelt) = (Vec::new(), String::new());
        while !text.is_empty() {
            let piece;
            (piece, text) = text.split_at(self.first_piece_len(text)?);
            spelt.clear();
            spelt.extend(piece.bytes().map(|byte| self.alphabet[usize::from(byte)]));
            ids.extend(
                self.pipeline.get_model().tokenize(&spelt).ok()?.iter().map(|token| token.id),
            );
        }
        Some(ids)
    }

    fn first_piece_len(&self, text: &str) -> Option<usize> {
        let piece = self.piece.find(text)?.as_str();
        let (last_start, last) = piece.char_indices().next_back()?;
        let leaves_last = last.is_whitespace() && last_start > 0 && piece.len() < text.len();
        Some(if leaves_last { last_start } else { piece.len() })
    }
}

/// The character that stands for each byte in a byte-level vocabulary.
pub fn alphabet() -> [char; 256] {
    // Printable Latin-1 stands for itself, and the other bytes follow it in order.
    let mut spare = '\u{100}'..;
    std::array::from_fn(|byte| match char::from(byte as u8) {
        printable @ ('!'..='~' | '¡'..='¬' | '®'..='ÿ') => printable,
        _ => spare.next().expect("Unicode goes on"),
    })
}

/// Whether NFC is sure to leave `text` as it is.
fn is_composed(text: &str) -> bool {
    text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes
}
