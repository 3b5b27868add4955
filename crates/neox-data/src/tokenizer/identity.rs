//! Whether two tokenizers are the same, in three senses.

use sha2::{Digest, Sha256};

use super::Tokenizer;
use super::trained::usual_end;

impl Tokenizer {
    /// A hex digest of all that decides the ids of a text or an example, whatever the files' names
    /// or spacing.
    pub fn fingerprint(&self) -> String {
        let Some(trained) = &self.trained else {
            return format!("{:x}", Sha256::digest("bytes"));
        };
        let mut digest = Sha256::new_with_prefix(&trained.json);
        // Only what departs from the file alone, so that the usual tokenizer has its file's digest.
        let marks: Vec<_> =
            trained.ends.iter().copied().filter(|&id| self.is_end_mark(id)).collect();
        if marks != usual_end(&trained.pipeline).as_slice() {
            digest.update(format!(" ends with {} of {marks:?}", trained.eod));
        }
        if trained.pipeline.get_encode_special_tokens() {
            digest.update(" splits special tokens");
        }
        format!("{:x}", digest.finalize())
    }

    /// A hex digest of what each id stands for, and of nothing else. Tokens that were written by
    /// one tokenizer can be read by any other that has the same.
    pub fn vocabulary_fingerprint(&self) -> String {
        self.fingerprint_of_first(self.id_limit())
    }

    /// The same, of the first `entries` ids.
    pub(crate) fn fingerprint_of_first(&self, entries: usize) -> String {
        let mut digest = Sha256::new();
        for (id, token) in
            (0..entries.min(self.id_limit()) as u32).filter_map(|id| Some((id, self.token(id)?)))
        {
            digest.update(format!("{id} {} {token}", token.len()));
        }
        format!("{:x}", digest.finalize())
    }

    /// Whether this is `earlier` with at most corrections: more added tokens, another end token, or
    /// other treatment of a text's start and end. Every id of `earlier` keeps its meaning.
    pub fn corrects(&self, earlier: &Self) -> bool {
        let (Some(now), Some(then)) = (&self.trained, &earlier.trained) else {
            return self.trained.is_none() && earlier.trained.is_none();
        };
        let learnt = |pipeline: &tokenizers::Tokenizer| {
            let mut model = serde_json::to_value(pipeline.get_model()).ok()?;
            Some([model["vocab"].take(), model["merges"].take()])
        };
        let is_kept = |(token, id): (String, u32)| now.pipeline.token_to_id(&token) == Some(id);
        now.json == then.json
            || learnt(&now.pipeline).is_some_and(|ours| Some(ours) == learnt(&then.pipeline))
                && then.pipeline.get_vocab(true).into_iter().all(is_kept)
    }
}
