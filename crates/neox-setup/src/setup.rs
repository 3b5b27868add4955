//! From a config to the run that it means, given the model that it starts from and its data.

use std::path::Path;

use burn::tensor::Device;
use neox_config::{AutoPrecision, Base, Config, Precision, Resume, Run, Start, Survey};
use neox_data::Tokenizer;
use neox_device::DeviceChoice;
use neox_model::optimizer;
use neox_plan::{Advisor, Plan};
use neox_store::{
    Checkpoint, Error, Migrated, Needs, Pretrained, open_tokenizer, with_revision_apart,
};

/// A resolved run. No weights have been read or downloaded for it yet.
pub struct Setup {
    /// With the keys that the model supplies.
    pub config: Config,
    /// What they resolve to.
    pub run: Run,
    /// The first weights, unless those are random: the checkpoint's, or else the base's.
    pub weights: Option<Pretrained>,
    /// The checkpoint that it goes on from.
    pub resume: Option<Checkpoint>,
    /// Set if it began in a release that predates examples.
    pub migrated: Option<Migrated>,
    /// What the run set out to fine-tune, in this process or an earlier one.
    pub base: Option<Base>,
    /// Lines for the user.
    pub notes: Vec<String>,
}

impl Setup {
    pub(crate) fn new(config: &Config, needs: Needs) -> Result<Self, Error> {
        let start = config.start()?;
        let resume = find_checkpoint(config, &start, needs)?;
        let (mut config, mut notes) = (config.clone(), Vec::new());
        if let Some(checkpoint) = &resume {
            if checkpoint.description().dpo.is_some() {
                config = config.for_dpo()?;
            }
            let kept = with_recipe_of(&config, checkpoint)?;
            if kept.recipe_keys() != config.recipe_keys() {
                notes.push(
                    "this run keeps the settings that it began with, not the recipe's".to_owned(),
                );
            }
            config = kept;
            config = config.with_batch_ranks(checkpoint.description().batch_ranks);
            config = config.with_vocab_multiple(checkpoint.description().model.vocab_multiple);
            if checkpoint.description().is_fp16() && config.is_set("fp16.type") {
                config = config.with_fp16_weights(&checkpoint.config()?);
            }
        }
        let (weights, base) = match (&resume, start.base) {
            // The checkpoint has all that the base had, so that need not be at hand any more.
            (Some(checkpoint), _) => (
                Some(Pretrained::from_checkpoint(checkpoint.clone())),
                checkpoint.description().base.clone(),
            ),
            (None, Some(base))
                if !(config.is_on("finetune") && is_own_folder(&base, start.resume.as_ref())) =>
            {
                let model = Pretrained::open(&base, needs.min(Needs::Weights))
                    .map_err(|error| Error::input(config.base_origin(), error))?;
                (Some(model), Some(base))
            }
            (None, base) if config.is_on("finetune") => {
                let lack = base.map_or("`load` names no model".to_owned(), |base| {
                    format!("{base}, which `load` names, holds no model")
                });
                let problem = format!(
                    "{lack}; name the one to fine-tune with --from, or train from random weights \
                     with --set finetune=false"
                );
                // A plan and the samples are the same with any weights.
                if needs == Needs::All {
                    return Err(Error::input(config.origin("finetune"), problem));
                }
                notes.push(format!("`train` will refuse {}: {problem}", config.origin("finetune")));
                (None, None)
            }
            (None, _) => (None, None),
        };
        notes.extend(weights.iter().flat_map(Pretrained::notes).cloned());
        if let Some(model) = weights.as_ref().filter(|_| base.is_some()) {
            config = complete(&config, model, resume.is_some(), &mut notes)?;
        }
        if config.has_auto_precision() {
            let precision = match (resume.as_ref().map(Checkpoint::description), &weights) {
                (Some(saved), _) if saved.is_fp16() => AutoPrecision::Fp16,
                (Some(saved), _) if saved.is_bf16() => AutoPrecision::Bf16,
                (Some(_), _) => AutoPrecision::Fp32,
                (None, Some(model)) if model.may_overflow_fp16()? => AutoPrecision::Bf16,
                (None, _) => AutoPrecision::Fp16,
            };
            config = config.with_auto_precision(precision);
        }
        let migrated = resume.as_ref().map(Checkpoint::migrated).transpose()?.flatten();
        Ok(Self { run: config.run()?, config, weights, resume, migrated, base, notes })
    }

    /// For a device on which BF16 is fastest. A trained model keeps its own type, which BF16 may be too
    /// coarse for.
    pub(crate) fn prefer_bf16(&mut self) -> Result<(), Error> {
        if self.config.has_auto_precision() && self.weights.is_none() {
            self.config = self.config.with_auto_precision(AutoPrecision::Bf16);
            self.run = self.config.run()?;
        }
        Ok(())
    }

    /// Gives a new run FP32 where the precision that was chosen for it is not to be had.
    pub(crate) fn suit_precision(
        &mut self,
        choice: DeviceChoice,
        device: &Device,
    ) -> Result<(), Error> {
        let is_ours_to_choose = self.config.has_auto_precision() && self.resume.is_none();
        if is_ours_to_choose && !optimizer::precision(&self.run).runs_on(device) {
            let advice = match self.run.precision {
                Precision::Bf16 => {
                    "; if the model's activations fit FP16, --set fp16.enabled=true is faster"
                }
                _ => "",
            };
            let lacking = self.run.precision.name();
            self.notes.push(format!(
                "{choice} cannot compute in {lacking}, so this run takes FP32{advice}"
            ));
            self.config = self.config.with_auto_precision(AutoPrecision::Fp32);
            self.run = self.config.run()?;
        }
        Ok(())
    }

    /// Resolves the run again, knowing what its data says of it.
    pub(crate) fn take_survey(&mut self, survey: Survey) -> Result<(), Error> {
        self.config = self.config.with_survey(survey);
        self.run = self.config.run()?;
        Ok(())
    }

    /// The plan of `run`, which is this one or a variant of it.
    pub(crate) fn plan(
        &self,
        run: &Run,
        vocab: usize,
        device: DeviceChoice,
    ) -> Result<Plan, Error> {
        Plan::new(run, vocab, device).map_err(blame(&self.config, "optimizer"))
    }

    pub(crate) fn advisor(&self, vocab: usize, device: DeviceChoice) -> Advisor<'_> {
        let Self { config, run, resume, weights, .. } = self;
        let with_optimizer = run.start.resume.as_ref().is_some_and(|wanted| wanted.optimizer);
        let could_adapt = weights.is_some() && resume.is_none();
        let keeps_formats = resume.is_some() && with_optimizer;
        Advisor { config, run, vocab, device, keeps_formats, could_adapt }
    }
}

/// Whether `config` leaves its precision open, and that comes to BF16 on `device`. A config that does not
/// resolve takes none.
pub fn takes_bf16(config: &Config, device: DeviceChoice) -> bool {
    let is_bf16 = |mut setup: Setup| {
        let resolves = !device.favors_bf16() || setup.prefer_bf16().is_ok();
        resolves && setup.run.precision == Precision::Bf16
    };
    config.has_auto_precision() && Setup::new(config, Needs::Description).is_ok_and(is_bf16)
}

/// `config`, with the recipe that its run began with if that has saved a checkpoint.
pub fn with_own_recipe(config: &Config) -> Result<Config, Error> {
    if config.recipe().is_none() {
        return Ok(config.clone());
    }
    match find_checkpoint(config, &config.start()?, Needs::Description)? {
        Some(checkpoint) => with_recipe_of(config, &checkpoint),
        None => Ok(config.clone()),
    }
}

fn with_recipe_of(config: &Config, checkpoint: &Checkpoint) -> Result<Config, Error> {
    if config.recipe().is_none() {
        return Ok(config.clone());
    }
    let began = checkpoint.description();
    Ok(config.with_recipe_of(began.recipe.as_ref(), &checkpoint.config()?, began.base.is_some())?)
}

/// For `map_err`: what `key` names cannot be used.
pub(crate) fn blame<E: ToString>(config: &Config, key: &str) -> impl Fn(E) -> Error {
    |problem| Error::input(config.origin(key), problem)
}

fn find_checkpoint(
    config: &Config,
    start: &Start,
    needs: Needs,
) -> Result<Option<Checkpoint>, Error> {
    let Some(Resume { folder, step, optimizer }) = &start.resume else {
        return Ok(None);
    };
    let needs = if *optimizer { needs } else { needs.min(Needs::Weights) };
    let found = Checkpoint::find(folder, *step, needs)?;
    if let (Some(checkpoint), Some(base)) = (&found, &start.base) {
        let recorded = checkpoint.description().base.as_ref();
        if !recorded.is_some_and(|recorded| is_same(recorded, base)) {
            let began = recorded.map_or("random weights".to_owned(), Base::to_string);
            let problem = format!(
                "{} is from a run that started from {began}, not from {base}; \
                 give another --out, or resume that run without naming a model to fine-tune",
                checkpoint.folder.display()
            );
            return Err(Error::input(config.base_origin(), problem));
        }
    }
    Ok(found)
}

/// Upstream's overlays give `load` and `save` one folder, which is empty when a run begins.
fn is_own_folder(base: &Base, resume: Option<&Resume>) -> bool {
    resume.is_some_and(|resume| resume.folder == Path::new(&base.name))
}

fn is_same(a: &Base, b: &Base) -> bool {
    let (a, b) = (&with_revision_apart(a), &with_revision_apart(b));
    let place = |base: &Base| Path::new(&base.name).canonicalize().ok();
    let revision = |base: &Base| base.revision.clone().unwrap_or("main".to_owned());
    (a.name == b.name || place(a).is_some() && place(a) == place(b))
        && (revision(a), a.step) == (revision(b), b.step)
}

/// Gives the config the model's shape and tokenizer.
fn complete(
    config: &Config,
    model: &Pretrained,
    resumes: bool,
    notes: &mut Vec<String>,
) -> Result<Config, Error> {
    let fuller = if resumes { model.base_with_fuller_tokenizer()? } else { None };
    let with_tokenizer = fuller.as_ref().unwrap_or(model);
    let own = with_tokenizer.tokenizer_source()?;
    let completed = config.with_model(model.name(), model.model(), model.vocab(), own.as_ref())?;
    if let (Some(_), Some(named)) = (own, config.tokenizer()?) {
        let key = if config.is_set("vocab_file") { "vocab_file" } else { "tokenizer_type" };
        let (origin, name) = (config.origin(key), model.name());
        match open_tokenizer(&named) {
            Ok(named) => {
                if let Some([ours, theirs]) =
                    vocabulary_difference(&named, &with_tokenizer.tokenizer()?)
                {
                    let problem =
                        format!("this tokenizer has {ours}, but that of {name} has {theirs}");
                    return Err(Error::input(origin, problem));
                }
            }
            // Published configs name files on their authors' machines.
            Err(error) if config.is_from_file(key) => {
                notes.push(format!("{origin}: {error}; using the tokenizer of {name}"));
            }
            Err(error) => return Err(Error::input(origin, error)),
        }
    }
    Ok(completed)
}

/// One tokenizer is saved in many ways, so only what its ids stand for is compared.
fn vocabulary_difference(a: &Tokenizer, b: &Tokenizer) -> Option<[String; 2]> {
    if a.vocabulary_fingerprint() == b.vocabulary_fingerprint() || b.corrects(a) {
        return None;
    } else if a.vocab_size() != b.vocab_size() {
        return Some([a, b].map(|tokenizer| format!("{} entries", tokenizer.vocab_size())));
    }
    (0..a.vocab_size() as u32).find_map(|id| {
        let texts = [a, b].map(|tokenizer| tokenizer.decode(&[id]).unwrap_or_default());
        (texts[0] != texts[1]).then(|| texts.map(|text| format!("{text:?} as token {id}")))
    })
}
