//! The largest model that each recipe can train in a given memory.

use std::num::NonZeroU32;

use neox_config::{Config, RECIPES_BY_MEMORY, Sources};
use neox_device::DeviceChoice;
use neox_store::Error;

use crate::{DryRun, MemoryLimit};

/// The models have one block and one head for each so much of their width, as large GPTs do.
const HEAD_SIZE: usize = 128;
/// That is 2.5 trillion parameters.
const MOST_BLOCKS: usize = 232;
/// Pythia's.
const ENTRIES: usize = 50_277;
const USUAL: &str = "finetune=true seq_length=512 max_position_embeddings=131072 train_iters=1000 \
                     pos_emb=rotary gpt_j_residual=true no_weight_tying=true";

/// A search among models like Pythia, for a user who has not chosen one yet.
pub struct Largest<'a> {
    /// Its settings apply to every model. Its recipe, if it names one, is the only one tried.
    pub sources: &'a Sources,
    /// The processes that train it.
    pub ranks: NonZeroU32,
    /// Where each runs.
    pub device: DeviceChoice,
    /// The size of the tokenizer, if not Pythia's.
    pub entries: Option<usize>,
}

/// A recipe, and the largest run that fits by it, if any does. Some settings do not go with every recipe.
pub type ByRecipe = (String, Result<Option<DryRun>, Error>);

impl Largest<'_> {
    /// What each recipe can train in `bytes`. It is an error if the settings go with none.
    pub fn within(&self, bytes: u64) -> Result<Vec<ByRecipe>, Error> {
        let config = Config::load(self.sources)?;
        let recipes = config.recipe().map_or(RECIPES_BY_MEMORY.to_vec(), |name| vec![name]);
        let mut found: Vec<_> =
            recipes.into_iter().map(|it| (it.to_owned(), self.by_recipe(it, bytes))).collect();
        if found.iter().all(|(_, run)| run.is_err()) {
            found.swap_remove(0).1?;
        }
        Ok(found)
    }

    fn by_recipe(&self, recipe: &str, bytes: u64) -> Result<Option<DryRun>, Error> {
        let (mut fitting, mut too_many, mut best) = (0, MOST_BLOCKS + 1, None);
        while fitting + 1 < too_many {
            let blocks = fitting.midpoint(too_many);
            match self.dry_run(recipe, blocks, bytes)? {
                run if run.plan().memory.total() <= bytes => (fitting, best) = (blocks, Some(run)),
                _ => too_many = blocks,
            }
        }
        Ok(best)
    }

    fn dry_run(&self, recipe: &str, blocks: usize, bytes: u64) -> Result<DryRun, Error> {
        let width = blocks * HEAD_SIZE;
        let own =
            format!("{USUAL} num_layers={blocks} num_attention_heads={blocks} hidden_size={width}");
        let set = own.split_whitespace().map(str::to_owned).chain(self.sources.set.clone());
        let sources =
            Sources { recipe: Some(recipe.to_owned()), set: set.collect(), ..self.sources.clone() };
        let config = Config::load(&sources)?.with_ranks(self.ranks);
        let has_tokenizer = self.sources.tokenizer.is_some();
        let entries = self.entries.or((!has_tokenizer).then_some(ENTRIES));
        DryRun::new(&config, self.device, entries, MemoryLimit::Bytes(bytes))
    }
}
