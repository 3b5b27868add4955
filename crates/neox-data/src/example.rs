//! What one record of a data file says, before it is tokenised.

/// A stretch of an example's text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub text: String,
    /// Whether the loss counts its tokens. A span that is not counted is only read.
    pub counted: bool,
}

/// Spans that are read one after another, with nothing between them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Example {
    pub spans: Vec<Span>,
}

impl Example {
    pub fn text(text: String) -> Self {
        Self { spans: vec![Span { text, counted: true }] }
    }

    pub fn prompted(prompt: String, completion: String) -> Self {
        let spans = [(prompt, false), (completion, true)];
        Self { spans: spans.map(|(text, counted)| Span { text, counted }).into() }
    }

    /// Whether any span is only read, so that labels must say which.
    pub fn is_prompted(&self) -> bool {
        self.spans.iter().any(|span| !span.counted)
    }

    /// Whether there is no text to train on. This is asked of the text, since some tokenizers
    /// start even an empty one with a token.
    pub fn is_empty(&self) -> bool {
        self.spans.iter().all(|span| !span.counted || span.text.is_empty())
    }
}
