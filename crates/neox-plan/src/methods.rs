//! Other ways to train, for a run that does not fit. Each changes what a step computes.

use neox_config::{Error, RECIPES_BY_MEMORY, SecondMoment, Storage, Update, WeightFormat};

use crate::state::State;
use crate::{Advice, Advisor};

const IN_BACKWARD: &str = "quantization.update=in_backward";
/// For adapters in a config that has no recipe to swap.
const LORA_RANK: usize = 8;
const LORA_RATE: f64 = 3e-4;

/// Settings, and what they do in words.
struct Method(Vec<String>, String);

impl Method {
    fn new(settings: &[&str], changes: &str) -> Self {
        Self(settings.iter().map(|&setting| setting.to_owned()).collect(), changes.to_owned())
    }
}

impl Advisor<'_> {
    /// The best way to fit by each method, in the order of their cost in loss.
    pub(crate) fn by_other_methods(
        &self,
        limit: u64,
        so_far: &[Advice],
    ) -> Result<Vec<Advice>, Error> {
        let in_backward = (self.run.optimizer.update != Update::InBackward)
            .then(|| Method::new(&[IN_BACKWARD], "the update in the backward pass"));
        let is_needed =
            |advice: &Advice| so_far.iter().all(|it| it.settings != advice.settings[1..]);
        let mut choices = Vec::from_iter(self.fit_by(in_backward, limit)?.filter(is_needed));
        for method in [self.lean(), self.lora(), self.qlora()] {
            choices.extend(self.fit_by(method, limit)?);
        }
        Ok(choices)
    }

    fn fit_by(&self, method: Option<Method>, limit: u64) -> Result<Option<Advice>, Error> {
        let Some(Method(mut settings, mut changes)) = method else { return Ok(None) };
        let config = &self.config.with_settings(&settings)?;
        // A group of parameters, for one, may match no adapter.
        let Some(run) = &config.run().ok().filter(|run| State::new(run, self.vocab).is_ok()) else {
            return Ok(None);
        };
        let best = Advisor { config, run, ..*self }.by_the_same_method(limit)?.into_iter().next();
        Ok(best.map(|further| {
            if !further.changes.is_empty() {
                changes += &format!("; {}", further.changes);
            }
            settings.extend(further.settings);
            Advice { changes, settings, ..further }
        }))
    }

    fn may_swap_recipe(&self) -> bool {
        self.config.recipe().is_some_and(|name| RECIPES_BY_MEMORY.contains(&name))
    }

    fn is_given(&self, key: &str) -> bool {
        self.config.is_set(key) && !self.config.is_from_recipe(key)
    }

    fn lean(&self) -> Option<Method> {
        const CHANGES: &str = "the lean recipe's INT8 weights, which may raise the loss by 1%";
        let own = &self.run.optimizer;
        if self.keeps_formats || self.run.frozen.is_some() || own.weights == WeightFormat::Int8 {
            return None;
        }
        let mut settings =
            vec!["quantization.weights=int8", "quantization.state=8bit", IN_BACKWARD];
        if SecondMoment::Factored.suits(own.rule) {
            settings.push("quantization.second_moment=factored");
        }
        if self.may_swap_recipe() {
            // The recipe would yield to the user's own keys.
            settings.retain(|it| it.split_once('=').is_some_and(|(key, _)| self.is_given(key)));
            settings.insert(0, "recipe=lean");
        }
        Some(Method::new(&settings, CHANGES))
    }

    fn lora(&self) -> Option<Method> {
        let changes = "LoRA, which trains only adapters over the model in INT8";
        (self.could_adapt && self.run.frozen.is_none()).then(|| self.adapters("lora", changes))
    }

    fn qlora(&self) -> Option<Method> {
        const IN_NF4: &str = "quantization.lora.base=nf4";
        let changes = format!("adapters over the model in four bits ({})", Storage::NF4_COST);
        match &self.run.frozen {
            _ if !self.could_adapt => None,
            Some(frozen) => (frozen.base != Storage::Nf4).then(|| Method::new(&[IN_NF4], &changes)),
            None => {
                let Method(mut settings, changes) = self.adapters("qlora", &changes);
                settings.extend((!self.may_swap_recipe()).then(|| IN_NF4.to_owned()));
                Some(Method(settings, changes))
            }
        }
    }

    /// In place of training all weights.
    fn adapters(&self, recipe: &str, changes: &str) -> Method {
        let Method(mut settings, mut changes) = match self.may_swap_recipe() {
            true => Method::new(&[&format!("recipe={recipe}")], changes),
            false => Method::new(&[&format!("quantization.lora.rank={LORA_RANK}")], changes),
        };
        for (key, is_int8) in [
            ("quantization.matmul", self.run.int8.is_some()),
            ("quantization.weights", self.run.optimizer.weights == WeightFormat::Int8),
        ] {
            settings.extend((is_int8 && self.is_given(key)).then(|| format!("{key}=null")));
        }
        // At the rate of a full fine-tune, adapters would hardly move.
        let (own, rate) = (self.run.schedule.lr, LORA_RATE.min(10.0 * self.run.schedule.lr));
        if rate > own && !self.may_swap_recipe() {
            settings.push(format!("optimizer.params.lr={:e}", rate as f32));
            changes += ", at a higher rate";
        }
        Method(settings, changes)
    }
}
