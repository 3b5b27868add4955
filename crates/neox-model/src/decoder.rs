//! Reading texts piece by piece, without going over them again.

use std::collections::HashMap;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use burn_lowbit::nn::{KeyValueCache, Piece, Pieces};
use lowbit_kernels::batch_invariant;

use crate::GptNeox;
use crate::context::Context;
use crate::tokens::ids_tensor;

/// A growing cache has room for each text to double, and for so many pages more. Growing copies it
/// to memory that the system must clear first, so short texts should need that only once.
const SPARE_PAGES: usize = 16;

/// Names one of a [`Decoder`]'s texts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TextId(u64);

#[derive(Clone, Debug)]
struct Text {
    /// How many tokens have been read.
    positions: usize,
    /// Those of every layer's cache that hold them.
    pages: Vec<u32>,
    most_pages: usize,
}

/// A model with the keys and values of the texts that it is reading.
///
/// A text's logits have the same bits whatever is read beside it, as far as
/// [`batch_invariant`] promises that of the device.
#[derive(Clone, Debug)]
pub struct Decoder {
    model: GptNeox,
    caches: Vec<KeyValueCache>,
    texts: HashMap<TextId, Text>,
    begun: u64,
    /// How many pages have ever been in use, and those of them that no longer are.
    pages: u32,
    free_pages: Vec<u32>,
}

impl GptNeox {
    /// A decoder that has read nothing. It shares the model's weights.
    pub fn decoder(&self) -> Decoder {
        let caches = self.layers.iter().map(|block| block.attention.empty_cache()).collect();
        let (texts, begun, pages, free_pages) = Default::default();
        Decoder { model: self.valid(), caches, texts, begun, pages, free_pages }
    }

    /// The FP32 logits of the token that follows `tokens`, of which the model reads as many from
    /// the end as it can.
    ///
    /// # Panics
    /// If `tokens` is empty.
    pub fn next_token_logits(&self, tokens: &[u32]) -> Tensor<1> {
        assert!(!tokens.is_empty(), "logits follow a token");
        let read = &tokens[tokens.len().saturating_sub(self.config.max_positions)..];
        let (model, sequences) = (self.valid(), self.sequences(0, read.len()));
        let inputs = ids_tensor(read.iter().copied(), [1, read.len()], &model.device());
        let x = model.hidden_states(&inputs, Context::new(&sequences, None));
        model.head().logits(x.narrow(0, read.len() - 1, 1)).reshape([self.vocab])
    }
}

impl Decoder {
    /// Where it computes.
    pub fn device(&self) -> Device {
        self.model.device()
    }

    /// The bytes of the keys and values of a text of so many `positions`.
    pub fn cache_bytes(&self, positions: usize) -> usize {
        let per_page: usize = self.caches.iter().map(KeyValueCache::page_elements).sum();
        let size = self.model.head().projection.weight.param().dtype().size();
        positions.div_ceil(Pieces::PAGE).saturating_mul(per_page * size)
    }

    /// Begins a text. The cache grows as tokens are read, but not past what its texts need if each
    /// reaches its `most_positions`.
    pub fn begin(&mut self, most_positions: usize) -> TextId {
        let most_pages = most_positions.min(self.model.config.max_positions).div_ceil(Pieces::PAGE);
        let id = TextId(self.begun);
        self.begun += 1;
        self.texts.insert(id, Text { positions: 0, pages: Vec::new(), most_pages });
        id
    }

    /// Leaves a text's room in the cache to others.
    pub fn end(&mut self, text: TextId) {
        self.free_pages.extend(self.texts.remove(&text).into_iter().flat_map(|text| text.pages));
    }

    /// How many tokens of `text` it has read.
    ///
    /// # Panics
    /// If the text has ended.
    pub fn positions(&self, text: TextId) -> usize {
        self.texts[&text].positions
    }

    /// Reads further tokens of some texts in one pass. Returns a row for each: the FP32 logits of
    /// the token that follows.
    ///
    /// # Panics
    /// If there is no text, or one has ended, has no tokens or passes the model's `max_positions`.
    pub fn feed(&mut self, texts: &[(TextId, &[u32])]) -> Tensor<2> {
        let (pieces, model) = (self.make_room(texts), &self.model);
        let (sequences, device) = (model.sequences_in(&pieces), model.device());
        let context = Context::new(&sequences, None);
        let tokens: Vec<_> = texts.iter().flat_map(|(_, tokens)| *tokens).copied().collect();
        let inputs = ids_tensor(tokens.iter().copied(), [1, tokens.len()], &device);
        let last_rows = texts.iter().scan(0, |end, (_, tokens)| {
            *end += tokens.len() as u32;
            Some(*end - 1)
        });
        batch_invariant(|| {
            let blocks = model.layers.iter().zip(&mut self.caches);
            let x = model.embeddings().forward(&inputs, context);
            let x = blocks.fold(x, |x, (block, cache)| block.forward(x, context, Some(cache)));
            model.head().logits(match tokens.len() == texts.len() {
                true => x,
                false => x.select(0, ids_tensor(last_rows, [texts.len()], &device)),
            })
        })
    }

    /// Gives the new tokens their positions and their pages.
    fn make_room(&mut self, texts: &[(TextId, &[u32])]) -> Pieces {
        let mut positions = Vec::new();
        for (id, tokens) in texts {
            let text = self.texts.get_mut(id).expect("the text has not ended");
            positions.push(text.positions..text.positions + tokens.len());
            text.positions += tokens.len();
            text.pages.resize_with(text.positions.div_ceil(Pieces::PAGE), || {
                self.free_pages.pop().unwrap_or_else(|| {
                    self.pages += 1;
                    self.pages - 1
                })
            });
        }
        let planned = |text: &Text| text.most_pages.min(2 * text.pages.len() + SPARE_PAGES);
        let pages = self.texts.values().map(planned).sum();
        self.caches.iter_mut().for_each(|cache| cache.plan_for(pages));
        let pieces: Vec<_> = (texts.iter().zip(positions))
            .map(|((id, _), positions)| Piece { positions, pages: &self.texts[id].pages })
            .collect();
        Pieces::new(&pieces, &self.model.device())
    }
}
