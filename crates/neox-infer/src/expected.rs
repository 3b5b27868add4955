//! When a text is the answer that was expected.

/// An answer may have this many tokens of whitespace around it. Without a limit, a model that writes
/// nothing else would never be found wrong.
const SPARE_TOKENS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Expected {
    /// Without whitespace at its ends.
    answer: String,
    /// How far a text goes on once it can no longer match.
    pub further_tokens: usize,
}

impl Expected {
    pub fn new(answer: &str, further_tokens: usize) -> Self {
        Self { answer: answer.trim().to_owned(), further_tokens }
    }

    /// A model may spell the answer in any tokens, but each has at least a byte.
    pub fn most_tokens(&self) -> usize {
        self.answer.len() + SPARE_TOKENS + 1
    }

    pub fn is(&self, text: &str) -> bool {
        text.trim() == self.answer
    }

    /// Whether a text that begins with `start` can still be the answer.
    pub fn may_follow(&self, start: &str) -> bool {
        self.answer.starts_with(start.trim_start()) || self.is(start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whitespace_at_the_ends_is_ignored() {
        let expected = Expected::new(" New York\n", 0);
        let judge = |text| (expected.may_follow(text), expected.is(text));
        assert_eq!(["New York", "\n New York \t"].map(judge), [(true, true); 2]);
        assert_eq!(["", " ", " New ", "New Yor"].map(judge), [(true, false); 4]);
        let wrong = ["new York", "New  York", "New\n", "New York.", "New York City"];
        assert_eq!(wrong.map(judge), [(false, false); 5]);
    }
}
