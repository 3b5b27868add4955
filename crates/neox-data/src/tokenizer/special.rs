//! What a chat template needs to know of special tokens.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::trained;
use super::{CHAT_TEMPLATE, Conventions, GENERATION_CONFIG, Tokenizer};

impl Tokenizer {
    /// As `tokenizer_config.json` holds them: one, or several by name.
    pub(crate) fn chat_templates(&self) -> Option<&Value> {
        self.conventions.get(CHAT_TEMPLATE)
    }

    /// The text of each token that has a role, such as `bos_token`. There is always an `eos_token`.
    pub(crate) fn special_tokens(&self) -> BTreeMap<String, String> {
        let named = self.conventions.iter().filter(|(role, _)| role.ends_with("_token"));
        let named = named.filter_map(|(role, text)| Some((role.clone(), text.as_str()?.into())));
        let end = self.token(self.eod()).map(|text| ("eos_token".to_owned(), text));
        end.into_iter().chain(named).collect()
    }

    /// The text of the tokens that it puts before a text.
    pub(crate) fn start_text(&self) -> String {
        self.frame().before.iter().filter_map(|&id| self.token(id)).collect()
    }

    /// The text of each end token that stands for no text.
    pub(crate) fn end_marks(&self) -> impl Iterator<Item = String> {
        let marks = self.end_tokens().iter().filter(|&&id| self.is_end_mark(id));
        marks.filter_map(|&id| self.token(id))
    }

    /// Where the first added token in `text` ends, apart from those that are whitespace.
    pub(crate) fn first_added_end(&self, text: &str) -> Option<usize> {
        let pipeline = self.trained.as_ref().map(|trained| &trained.pipeline);
        let added = |id| Some(trained::added(pipeline?, id)?.content.clone());
        let tokens = self.encode_bare(text).ok()?.into_iter().filter_map(added);
        let tokens = tokens.chain(self.end_marks()).filter(|token| !token.trim().is_empty());
        tokens.filter_map(|token| Some(text.find(&token)? + token.len())).min()
    }

    /// A copy with more `conventions`, which also stops at `end` if that is a token.
    pub(crate) fn amended(&self, conventions: Conventions, end: &str) -> Self {
        let mut all = self.conventions.clone();
        all.extend(conventions);
        let trained = self.trained.as_deref().map(|trained| {
            let mut copy = Box::new(trained.clone());
            let ends = &mut copy.ends;
            if let Some(id) = trained.pipeline.token_to_id(end).filter(|id| !ends.contains(id)) {
                ends.push(id);
                all.entry(GENERATION_CONFIG).or_insert(json!({}))["eos_token_id"] = json!(ends);
            }
            copy
        });
        Self { trained, conventions: all }
    }
}
