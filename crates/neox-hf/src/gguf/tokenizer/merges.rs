//! A BPE's merges, and the scores with which a tokenizer that has no merges does the same.

use std::collections::HashMap;

use serde_json::Value;

/// The merges of a `tokenizer.json`.
pub(super) struct Merges<'a> {
    pairs: Vec<[&'a str; 2]>,
    ranks: HashMap<[&'a str; 2], usize>,
}

/// What the merges make of a token's own text.
pub(super) struct Merged {
    /// One, if they lead to the token.
    pub pieces: usize,
    /// The rank of the last merge that applied.
    last: Option<usize>,
}

impl Merged {
    /// SentencePiece joins the neighbours whose union scores highest. In any text, neighbours that
    /// make up a token have come about as they do in its own text, since no merge has crossed their
    /// ends. So only that last merge ever gives the token, and its rank can stand for the token's.
    pub(super) fn score(&self) -> f32 {
        self.last.map_or(0.0, |rank| -(rank as f32))
    }
}

impl<'a> Merges<'a> {
    pub(super) fn new(model: &'a Value) -> Self {
        let pair = |merge: &'a Value| Some([merge[0].as_str()?, merge[1].as_str()?]);
        let pairs: Vec<_> =
            model["merges"].as_array().into_iter().flatten().flat_map(pair).collect();
        Self { ranks: pairs.iter().copied().zip(0..).collect(), pairs }
    }

    /// Each merge as a line of `merges.txt`.
    pub(super) fn lines(&self) -> Vec<String> {
        self.pairs.iter().map(|pair| pair.join(" ")).collect()
    }

    pub(super) fn apply(&self, text: &str) -> Merged {
        let mut bounds: Vec<_> =
            text.char_indices().map(|(at, _)| at).chain([text.len()]).collect();
        let rank = |at: &[usize]| self.ranks.get(&[&text[at[0]..at[1]], &text[at[1]..at[2]]]);
        let mut last = None;
        while let Some((&first, middle)) =
            bounds.windows(3).zip(1..).filter_map(|(at, middle)| Some((rank(at)?, middle))).min()
        {
            last = Some(first);
            bounds.remove(middle);
        }
        Merged { pieces: bounds.len() - 1, last }
    }
}
