//! The built-in configs, whose keys lie under all others and yield to them.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::config::{Recipe, Source, dotted_keys};
use crate::{Config, Error, keys, yaml};

/// Each recipe's name, and its file in configs/.
const RECIPES: &[(&str, &str)] = &[
    ("finetune", include_str!("../configs/finetune.yml")),
    ("lean", include_str!("../configs/lean.yml")),
    ("lora", include_str!("../configs/lora.yml")),
    ("qlora", include_str!("../configs/qlora.yml")),
    ("dpo", include_str!("../configs/dpo.yml")),
];

/// The recipes that differ in nothing but their method and the rate that it needs, from the most memory
/// a parameter to the least.
pub const RECIPES_BY_MEMORY: [&str; 4] = ["finetune", "lean", "lora", "qlora"];

/// The key that names a recipe.
pub(crate) const KEY: &str = "recipe";

/// How the keys begin that decide a run's memory, and not what it learns.
const ON_MEMORY: [&str; 4] = [KEY, "quantization.", "fp16.enabled", "checkpoint_activations"];

/// Keys that say one thing in two ways. Where they come from different places, the weaker goes.
const RIVALS: [[&str; 2]; 5] = [
    ["train_iters", "train_epochs"],
    ["optimizer.params.lr", "base_lr"],
    ["optimizer.params.lr", "base_lr_for_text"],
    ["eval_interval", "evals_per_run"],
    ["log_interval", "logs_per_run"],
];

/// What finetune.yml and lora.yml set while they were ordinary configs, and runs recorded no recipe.
const FORMER_KEYS: [&str; 19] = [
    "quantization.lora.rank",
    "quantization.lora.alpha",
    "checkpoint_activations",
    "use_bnb_optimizer",
    "optimizer.",
    "weight_decay",
    "gradient_clipping",
    "fp16.",
    "seq_length",
    "train_micro_batch_size_per_gpu",
    "train_iters",
    "lr_decay_style",
    "warmup",
    "split",
    "eval_interval",
    "eval_iters",
    "checkpoint_factor",
    "keep_last_n_checkpoints",
    "log_interval",
];

/// The names of the built-in recipes.
pub fn recipe_names() -> impl Iterator<Item = &'static str> {
    RECIPES.iter().map(|&(name, _)| name)
}

impl Recipe {
    /// The built-in one that `source` asks for.
    pub(crate) fn named(name: &Value, source: &Source) -> Result<Self, Error> {
        let Some(&(name, text)) = RECIPES.iter().find(|(known, _)| name == known) else {
            let names: Vec<_> = recipe_names().collect();
            return Err(source.error(KEY, keys::unsupported(name, &names)));
        };
        let keys = dotted_keys(&yaml::parse_keys(name, text)?.into());
        Ok(Self { name: name.to_owned(), keys, is_implied: false })
    }

    /// Removes from a file's `block`, whose keys start with `prefix`, all that only repeats this
    /// recipe, and returns those keys. What stays of a copy of its file is the user's changes.
    pub(crate) fn subtract(&self, prefix: &str, block: &mut Map<String, Value>) -> Vec<String> {
        let mut repeated = Vec::new();
        block.retain(|name, value| match (format!("{prefix}{name}"), value) {
            (key, Value::Object(inner)) if !inner.is_empty() => {
                repeated.extend(self.subtract(&format!("{key}."), inner));
                !inner.is_empty()
            }
            (key, value) => {
                let is_repeated = self.keys.get(&key) == Some(value);
                repeated.extend(is_repeated.then_some(key));
                !is_repeated
            }
        });
        repeated
    }
}

impl Config {
    /// The name of its recipe.
    pub fn recipe(&self) -> Option<&str> {
        Some(&self.recipe.as_ref()?.name)
    }

    /// All keys of its recipe, dotted, for a checkpoint to record.
    pub fn recipe_keys(&self) -> Option<&BTreeMap<String, Value>> {
        Some(&self.recipe.as_ref()?.keys)
    }

    /// This config for a run that trains by DPO. Its recipe is then `dpo`, unless the user has named
    /// another. That takes `dpo`'s learning rate, since its own would ruin the model.
    pub fn for_dpo(&self) -> Result<Self, Error> {
        const RATE: &str = "base_lr";
        /// Adapters learn as much as all weights do at so many times the rate.
        const FOR_ADAPTERS: f64 = 15.0;
        let Some(ours) = self.recipe.clone() else { return Ok(self.clone()) };
        let dpo = Recipe::named(&"dpo".into(), &Source::Flag("--recipe"))?;
        let factor = if self.is_set("quantization.lora.rank") { FOR_ADAPTERS } else { 1.0 };
        let rate = factor * dpo.keys[RATE].as_f64().expect("the recipe has a rate");
        let mut recipe = if ours.is_implied { Recipe { is_implied: true, ..dpo } } else { ours };
        recipe.keys.insert(RATE.to_owned(), rate.into());
        // Pairs without labels would pass for plain text.
        recipe.keys.remove("base_lr_for_text");
        let mut config = self.clone();
        config.lift_recipe();
        config.recipe = Some(recipe);
        config.settle()?;
        Ok(config)
    }

    /// This config with its recipe as it was when a run began: the [keys](Self::recipe_keys) that
    /// the run has `recorded`, or else those of the [config](Self::to_json) that it has `saved`.
    /// It `has_base` if it fine-tunes a model.
    ///
    /// A config that names another recipe than the run's stays as it is.
    pub fn with_recipe_of(
        &self,
        recorded: Option<&BTreeMap<String, Value>>,
        saved: &Value,
        has_base: bool,
    ) -> Result<Self, Error> {
        let Some(ours) = &self.recipe else { return Ok(self.clone()) };
        let is_former = |key: &str| {
            FORMER_KEYS.iter().any(|it| key == *it || it.ends_with('.') && key.starts_with(it))
        };
        let keys = recorded.cloned().unwrap_or_else(|| {
            dotted_keys(saved).into_iter().filter(|(key, _)| is_former(key)).collect()
        });
        let name = keys.get(KEY).and_then(Value::as_str);
        let is_meant = name.map_or_else(
            || {
                let has_adapters = !saved["quantization"]["lora"]["rank"].is_null();
                matches!(&*ours.name, "finetune" | "lora")
                    && self.is_set("quantization.lora.rank") == has_adapters
            },
            |name| name == ours.name,
        );
        let mut config = self.clone();
        if is_meant || ours.is_implied {
            config.lift_recipe();
            let name = name.unwrap_or(&ours.name).to_owned();
            config.recipe = Some(Recipe { name, keys, is_implied: ours.is_implied });
            config.began_from_base = has_base;
            config.settle()?;
        }
        Ok(config)
    }

    /// Takes the recipe's keys out, so that others can be set before it is [laid](Self::settle) again.
    pub(crate) fn lift_recipe(&mut self) {
        let is_recipes = |(key, source): (&String, &Source)| {
            matches!(source, Source::Recipe(_)).then(|| key.clone())
        };
        let keys: Vec<_> = self.sources.iter().rev().filter_map(is_recipes).collect();
        for key in keys {
            // A block that the recipe made may have gained keys of the model's.
            if self.get(&key).and_then(Value::as_object).is_none_or(Map::is_empty) {
                self.unset(&key);
                self.sources.remove(&key);
            }
        }
    }

    /// Lets the command line's keys displace their rivals in files, and adds those of the recipe
    /// that nothing else decides.
    pub(crate) fn settle(&mut self) -> Result<(), Error> {
        for [key, rival] in rivals() {
            if self.overrules(rival, key) {
                self.unset(key);
            }
        }
        let Some(Recipe { name, mut keys, .. }) = self.recipe.clone() else { return Ok(()) };
        // An ordinary config that stands in for a recipe had nothing yield.
        let yields = keys.contains_key(KEY);
        keys.retain(|key, _| !(self.decides(key) || yields && self.contradicts(key)));
        // From random weights, the user's config says how to train, and `lean` only in how much memory.
        let fine_tunes = self.from.is_some() || self.began_from_base || self.is_on("finetune");
        if name == "lean" && !fine_tunes {
            let is_on_memory = |key: &str| ON_MEMORY.iter().any(|start| key.starts_with(start));
            keys.retain(|key, _| is_on_memory(key) || self.repeated.contains(key));
        }
        let source = Source::Recipe(name);
        keys.into_iter().try_for_each(|(key, value)| self.set(&key, value, &source))
    }

    /// Whether `key` or a rival has been given, or a block around it has been replaced or removed.
    fn decides(&self, key: &str) -> bool {
        let mut around = std::iter::successors(Some(key), |key| Some(key.rsplit_once('.')?.0));
        let is_closed = |key: &str| {
            self.assigned.contains(key) || self.entry(key).is_some_and(|it| !it.is_object())
        };
        self.entry(key).is_some()
            || around.any(is_closed)
            || rivals().any(|[ours, rival]| ours == key && self.is_set(rival))
    }

    /// Whether the keys that have been given leave no place for a recipe's `key`.
    fn contradicts(&self, key: &str) -> bool {
        match key {
            "optimizer.params.betas" | "optimizer.params.eps" => {
                let rule = self.get("quantization.optimizer").or(self.get("optimizer.type"));
                rule.and_then(Value::as_str).is_some_and(|it| !it.to_lowercase().contains("adam"))
            }
            "quantization.second_moment" => {
                let rule = self.get("quantization.optimizer").or(self.get("optimizer.type"));
                let rule = rule.and_then(Value::as_str).map(str::to_lowercase);
                rule.is_some_and(|it| !it.contains("adam") && it != "muon")
            }
            "train_batch_size" => {
                const MICRO: &str = "train_micro_batch_size_per_gpu";
                self.is_set(MICRO)
                    && !self.is_auto(MICRO)
                    && self.is_set("gradient_accumulation_steps")
            }
            "base_lr_for_text" => self.is_set("base_lr"),
            "split_limit" => self.is_set("split"),
            _ => false,
        }
    }
}

/// Each of [`RIVALS`], in both orders.
fn rivals() -> impl Iterator<Item = [&'static str; 2]> {
    RIVALS.into_iter().flat_map(|[a, b]| [[a, b], [b, a]])
}
