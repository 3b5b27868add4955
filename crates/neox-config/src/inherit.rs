//! A config for a model that exists already: the model fills in the keys that are not set, and
//! those that are must agree with it.

use crate::config::{Inherited, Source};
use crate::reader::MAX_SIZE;
use crate::{
    Activation, Config, Difference, Error, Model, Norm, Parameter, Part, Projection, Tokenizer,
    sources,
};

impl Config {
    /// This config for a trained `model` with `vocab` rows in its token table, which messages
    /// call `name`. Its `tokenizer`, if given, replaces the config's.
    ///
    /// [`Config::run`] then refuses a key that contradicts the model.
    pub fn with_model(
        &self,
        name: &str,
        model: &Model,
        vocab: usize,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<Self, Error> {
        let (mut config, source) = (self.clone(), Source::Model(name.to_owned()));
        for (key, value) in model.settings() {
            // Now, or a wrong size would be blamed for not dividing one of the model's.
            if matches!(key, "hidden_size" | "num_attention_heads" | "num_kv_heads")
                && let Some(ours) = self.get(key).filter(|ours| ours.as_f64() != value.as_f64())
            {
                let (ours, theirs) = (ours.to_string(), value.to_string());
                return Err(contradiction(self, name, Difference { key, ours, theirs }));
            }
            let is_given =
                self.is_set(key) || key == "intermediate_size" && self.is_set("expansion_factor");
            // That key is first of all the choice of optimizer, which is the config's to make.
            if !is_given && !value.is_null() && key != "use_bnb_optimizer" {
                config.set(key, value, &source)?;
            }
        }
        if let Some(tokenizer) = tokenizer {
            sources::set_tokenizer(&mut config, tokenizer, &source)?;
        }
        config.inherited = Some(Inherited { name: name.to_owned(), model: model.clone(), vocab });
        Ok(config)
    }
}

impl Model {
    /// Holds a model that was read from the file `name` to the rules of a config.
    pub fn check(&self, name: &str) -> Result<(), Error> {
        Config::default().with_model(name, self, 1, None)?.model()?;
        self.check_unkeyed().map_err(|problem| Error::input(name, problem))
    }

    /// The part of [`check`](Self::check) for the fields that no key sets.
    pub fn check_unkeyed(&self) -> Result<(), String> {
        let is_positive =
            |number: &Option<f64>| number.is_none_or(|it| it > 0.0 && (it as f32).is_normal());
        let heads = (self.heads + 2 * self.kv_heads) as u128;
        let fits = |size| (1..=u128::from(MAX_SIZE)).contains(&(heads * size as u128));
        let fields = [
            ("head_size", self.head_size.is_none_or(|size| fits(size) && !self.qk_norm)),
            ("head_norms", !self.head_norms || !self.qk_norm),
            (
                "gains_from_one",
                !self.gains_from_one || self.norm == Norm::Rms && !self.has_stable_table(),
            ),
            ("rope_scaling", self.rope().is_none_or(|it| it.is_sound())),
            (
                "window_rope",
                self.window_rope.is_none_or(|it| it.is_sound() && self.rope().is_some()),
            ),
            ("score_scale", is_positive(&self.score_scale)),
            ("score_cap", is_positive(&self.score_cap)),
            ("logit_cap", is_positive(&self.logit_cap)),
            ("family", self.is_family_sound()),
        ];
        let invalid = fields.iter().find(|(_, is_valid)| !is_valid);
        invalid.map_or(Ok(()), |(field, _)| Err(format!("its `{field}` is out of range")))
    }

    fn has_stable_table(&self) -> bool {
        self.stable_tokens || self.stable_positions
    }

    /// Whether the family's layers have every row of ours once.
    fn is_family_sound(&self) -> bool {
        let Some(family) = &self.family else { return true };
        let parts = || family.linears.iter().flat_map(|(_, parts)| parts);
        let is_covered = |matrix: Parameter| {
            matrix.projections.iter().map(Projection::outputs).sum::<usize>() == matrix.shape[0]
        };
        self.heads <= Self::MOST_PUBLISHED_HEADS
            && parts().count() == 6 + usize::from(self.gated)
            && parts().all(|part| parts().filter(|it| *it == part).count() == 1)
            && parts().any(|it| *it == Part::Gate) == self.gated
            && self.matrices(0).all(is_covered)
    }
}

impl Inherited {
    /// Makes `ours`, which the keys gave, the inherited model, or says which key stands in the way.
    /// Returns notes on the keys that give way instead.
    pub(crate) fn impose(&self, config: &Config, ours: &mut Model) -> Result<Vec<String>, Error> {
        let Self { name, model, vocab } = self;
        let mut notes = Vec::new();
        // Upstream trains with the tanh form and exports as the exact one, so Pythia's configs
        // differ from Pythia's models in this. Fine-tuning starts from the model as it is served.
        let form = |activation| match activation {
            Activation::Gelu => Some("exact GELU"),
            Activation::GeluTanh => Some("GELU's tanh approximation"),
            _ => None,
        };
        if let (Some(asked), Some(kept)) = (form(ours.activation), form(model.activation))
            && asked != kept
            && ours.gated == model.gated
        {
            // The key has no say over a gate.
            if !model.gated {
                let origin = config.origin("bias_gelu_fusion");
                notes.push(format!("{origin} asks for {asked}; keeping {kept}, as {name} has"));
            }
            ours.activation = model.activation;
        }
        let padding = ["make_vocab_size_divisible_by", "model_parallel_size"];
        if !vocab.is_multiple_of(ours.vocab_multiple)
            && let Some(key) = padding.into_iter().find(|key| config.is_set(key))
        {
            notes.push(format!(
                "{} pads the vocabulary to a multiple of {}; keeping the {vocab} rows of {name}",
                config.origin(key),
                ours.vocab_multiple,
            ));
        }
        ours.stable_positions = model.stable_positions;
        if let Some(found) = ours.difference(model) {
            return Err(contradiction(config, name, found));
        }
        let Model { hidden_dropout, attention_dropout, init, output_init, .. } = *ours;
        // Every tokenizer that fits the table is then padded to it.
        let vocab_multiple = *vocab;
        *ours = Model {
            vocab_multiple,
            hidden_dropout,
            attention_dropout,
            init,
            output_init,
            ..model.clone()
        };
        Ok(notes)
    }
}

fn contradiction(config: &Config, name: &str, difference: Difference) -> Error {
    let Difference { key, ours, theirs } = difference;
    let is_users =
        |key: &&str| config.is_set(key) && !matches!(config.source(key), Some(Source::Model(_)));
    let widths = ["expansion_factor", key, "mlp_multiple_of"].into_iter().find(is_users);
    let blamed = widths.filter(|_| key == "intermediate_size").unwrap_or(key);
    let problem = format!(
        "this run has `{key}` {ours}, but {name} has {theirs}; \
         take the model's with --set {blamed}=null"
    );
    config.error(blamed, problem)
}
