//! Tokens to text as they come, in whole characters.

use neox_data::{Result, Tokenizer};

/// A token's text can depend on those before it: it may end their character, or lose its leading
/// space at the start of a text. So each is decoded after a few of them.
pub(crate) struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    ids: Vec<u32>,
    /// How many of `ids` are only context. The rest start on a character.
    context: usize,
    /// Bytes of the text of `ids` that have been given out, or are the context's.
    shown: usize,
}

impl<'a> TextStream<'a> {
    /// A stream of the text that follows `prompt`.
    pub fn after(prompt: &[u32], tokenizer: &'a Tokenizer) -> Result<Self> {
        // Only at the very start of its ids does a decoder take away the space that a text was given.
        let prompt = if prompt == tokenizer.adds_space_after().as_slice() { &[] } else { prompt };
        let shown = tokenizer.decode(prompt)?.len();
        Ok(Self { tokenizer, ids: prompt.to_vec(), context: prompt.len(), shown })
    }

    /// The characters that `id` completes.
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.ids.push(id);
        let text = self.tokenizer.decode(&self.ids)?;
        // The first bytes of a character decode as U+FFFD until the rest have come.
        let whole = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let new = whole.get(self.shown..).unwrap_or_default().to_owned();
        self.shown += new.len();
        if whole.len() == text.len() {
            self.ids.drain(..self.context);
            self.context = self.ids.len();
            self.shown = self.tokenizer.decode(&self.ids)?.len();
        }
        Ok(new)
    }

    /// What was held back for a character that never ended.
    pub fn finish(&self) -> Result<String> {
        let text = self.tokenizer.decode(&self.ids)?;
        Ok(text.get(self.shown..).unwrap_or_default().to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces(prompt: &[u32], ids: &[u32], tokenizer: &Tokenizer) -> Vec<String> {
        let mut stream = TextStream::after(prompt, tokenizer).unwrap();
        let mut pieces: Vec<_> = ids.iter().map(|&id| stream.push(id).unwrap()).collect();
        pieces.push(stream.finish().unwrap());
        pieces
    }

    #[test]
    fn a_character_comes_with_its_last_byte() {
        let bytes = Tokenizer::bytes();
        let [prompt, text] = ["né", "a€é"].map(|text| bytes.encode(text).unwrap());
        assert_eq!(pieces(&prompt, &text, &bytes), ["a", "", "", "€", "", "é", ""]);
    }

    #[test]
    fn broken_characters_are_marked_and_not_lost() {
        let found = pieces(&[0], &[0xff, 0x61, 0xe2, 0x82], &Tokenizer::bytes());
        assert_eq!(found, ["", "\u{fffd}a", "", "", "\u{fffd}"]);
    }

    #[test]
    fn a_sentencepiece_word_keeps_its_space() {
        let definition = r#"{
            "model": {"type": "WordLevel", "unk_token": "</s>", "vocab": {"</s>": 0, "▁a": 1, "▁b": 2}},
            "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
        }"#;
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, definition).unwrap();
        let tokenizer = Tokenizer::from_json_file(file.path()).unwrap();
        assert_eq!(tokenizer.decode(&[2]).unwrap(), "b");
        assert_eq!(pieces(&[1], &[2, 1], &tokenizer), [" b", " a", ""]);
    }
}
