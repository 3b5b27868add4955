//! From a config's data keys to micro batches.

mod form;
mod length;
mod order;
mod parts;

use std::sync::Arc;

use neox_config::{Config, Fullest, Run, Steps, Survey};
use neox_data::{MicroBatch, MicroBatches, PromptForm, Sample, Tokenizer};
use neox_store::{Error, Needs, open_tokenizer};

use crate::Setup;
use crate::fit::{Budget, SURVEYED_TOKENS};
use crate::setup::blame;
pub(crate) use form::names;
use order::Orders;
use parts::{Part, Parts};

const MOST_TEXT_FOR_A_PLAN: u64 = 256 << 20;

/// One of a run's training samples.
pub struct TrainingSample {
    /// Without padding: one, or a chosen answer and its rejected one.
    pub sequences: Vec<Sample>,
    /// The run's.
    pub seq_length: usize,
    /// What made its tokens.
    pub tokenizer: Tokenizer,
}

/// Training sample `index`, counted from 0.
pub fn training_sample(config: &Config, index: u64) -> Result<TrainingSample, Error> {
    let setup = &mut Setup::new(config, Needs::Description)?;
    let tokenizer = tokenizer_of(&setup.config, &setup.run)?;
    let RunData { train, training, tokenizer, .. } =
        RunData::open(setup, tokenizer, Purpose::Samples, None)?;
    let Run { batch, steps, .. } = setup.run;
    let count = train.indices(steps.train * batch.accumulation as u64 - 1).end;
    if train.samples().has_epochs() && index >= count {
        let problem = format!("there is no sample {index}: the run has {count}, counted from 0");
        return Err(Error::input("--index", problem));
    }
    let sequences = train.samples().sequences(index).map_err(|error| match error {
        neox_data::Error::Invalid(_) => Error::input("--index", error),
        _ => Error::input(config.origin(&training.paths_key()), error),
    })?;
    Ok(TrainingSample { sequences, seq_length: batch.seq_length, tokenizer })
}

/// Why a run's data is opened.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Training,
    /// Held-out data is opened only if it has a say in the samples' length.
    Samples,
    /// No more text is tokenised than takes some seconds.
    Plan,
}

/// A run's tokenizer and samples.
pub struct RunData {
    /// What made the tokens.
    pub tokenizer: Tokenizer,
    /// The training samples.
    pub train: Arc<MicroBatches>,
    /// Absent when evaluation is off, or has no data.
    pub valid: Option<Arc<MicroBatches>>,
    /// Likewise.
    pub test: Option<Arc<MicroBatches>>,
    /// The global batches that one validation scores, and that the test does.
    pub held_out_steps: [u64; 2],
    pub(crate) notes: Vec<String>,
    /// All that fixes the training samples but the seed, the batch and their number.
    pub(crate) fingerprint: String,
    /// All that fixes the validation samples; empty without any.
    pub(crate) valid_fingerprint: String,
    pub(crate) training: Part,
    pub(crate) prompt_form: Option<PromptForm>,
}

impl RunData {
    /// Opens the data, which may mean tokenising it, and gives `setup` what only the data can say.
    /// The order of a stream, which can be large, is not [drawn](Self::draw) yet.
    pub(crate) fn open(
        setup: &mut Setup,
        tokenizer: Tokenizer,
        purpose: Purpose,
        budget: Option<Budget>,
    ) -> Result<Self, Error> {
        let most_text = if purpose == Purpose::Plan { MOST_TEXT_FOR_A_PLAN } else { u64::MAX };
        let is_length_given = setup.config.is_set("seq_length") && setup.migrated.is_none();
        let with_held_out = !(purpose == Purpose::Samples && is_length_given);
        let mut parts = Parts::new(setup, &tokenizer, most_text)?;
        let training = parts.training()?;
        let prompt_form = parts.settle_form(&training)?;
        let held_out = if with_held_out { parts.held_out()? } else { [None, None] };
        let mut notes = parts.notes;
        let all: Vec<_> = [&training].into_iter().chain(held_out.iter().flatten()).collect();
        let survey = Survey {
            has_pairs: training.has_preferences(),
            is_plain_text: !training.corpora().any(|corpus| corpus.has_labels()),
            ..length::fit_examples(setup, &all)?
        };
        setup.take_survey(survey)?;
        all.iter().try_for_each(|part| part.check_objective(&setup.config, &setup.run))?;
        if setup.run.dpo.is_some() && setup.resume.is_none() {
            // The parts stay as they are, since the recipes divide data alike.
            setup.config = setup.config.for_dpo()?;
            setup.run = setup.config.run()?;
        }

        let held_out_length = survey.held_out_length.unwrap_or(setup.run.batch.seq_length);
        let samples = Orders::new(setup, &tokenizer, held_out_length).samples(&training);
        budget.iter().try_for_each(|budget| budget.fit(setup, samples.as_ref().ok()))?;
        let (run, orders) = (&setup.run, Orders::new(setup, &tokenizer, held_out_length));
        let train = Arc::new(orders.training(&training, samples, &mut notes)?);
        let mut scored = |part: &Option<Part>| match part {
            Some(part) => orders.held_out(part, &mut notes).map(|it| it.map(Arc::new)),
            None => Ok(None),
        };
        let (valid, test) = (scored(&held_out[0])?, scored(&held_out[1])?);

        let held_out_steps = [(0, &valid), (1, &test)].map(|(at, batches)| {
            held_out[at].as_ref().zip(batches.as_ref()).map_or(0, |it| orders.steps_of(it.0, it.1))
        });
        let fixed_steps = orders.steps_for_epochs(&training);

        let Run { data, seed, .. } = run;
        let rules = format!(
            "{} mask_after_eod={}",
            match train.samples().has_examples() {
                true => format!("{:?} chop={:?}", data.packing, data.allow_chopped),
                false => "Stream".to_owned(),
            },
            data.mask_after_eod
        );
        let fingerprint = format!("{} {rules}", training.fingerprint());
        let valid_fingerprint =
            held_out[0].as_ref().filter(|_| valid.is_some()).map_or(String::new(), |part| {
                let count = orders.wanted(part).unwrap_or(u64::MAX);
                let beta = run.dpo.map_or(String::new(), |dpo| format!(" beta={}", dpo.beta));
                format!(
                    "{} {rules} seed={seed} {count}x{held_out_length}{beta}",
                    part.fingerprint()
                )
            });
        let data = Self {
            tokenizer,
            train,
            valid,
            test,
            held_out_steps,
            notes,
            fingerprint,
            valid_fingerprint,
            training,
            prompt_form,
        };
        let order_bytes = data.orders().map(|batches| batches.samples().bytes()).sum();
        let survey =
            Survey { epochs: data.more_epochs(setup).filter(|_| fixed_steps.is_none()), ..survey };
        setup.take_survey(survey)?;
        let steps = if fixed_steps.is_some() { fixed_steps } else { data.epoch_steps(setup)? };
        let fullest = data.fullest(&setup.run, steps).filter(|_| purpose != Purpose::Samples);
        setup.take_survey(Survey { steps, order_bytes, fullest, ..survey })?;
        Ok(data)
    }

    /// What `train_epochs: auto` comes to for few examples. A task takes so many updates to learn,
    /// however few its examples are.
    fn more_epochs(&self, Setup { config, run, .. }: &Setup) -> Option<u64> {
        const ENOUGH_STEPS: u64 = 200;
        const MOST_EPOCHS: u64 = 20;
        let has_answers = self.training.corpora().any(|corpus| corpus.has_labels());
        let applies = has_answers && run.dpo.is_none() && self.train.samples().has_epochs();
        let needed = || ENOUGH_STEPS.div_ceil(self.train.steps_in(1).max(1));
        (applies && config.is_auto("train_epochs"))
            .then(|| needed().clamp(Steps::USUAL_EPOCHS, MOST_EPOCHS))
    }

    fn epoch_steps(&self, setup: &Setup) -> Result<Option<u64>, Error> {
        let Setup { config, run, migrated, .. } = setup;
        let Some(epochs) = run.steps.epochs else { return Ok(None) };
        let kept = migrated.and_then(|migrated| migrated.steps_in(epochs));
        let steps = kept.unwrap_or_else(|| self.train.steps_in(epochs));
        if steps == 0 {
            let (samples, batch) =
                (self.train.period() * run.batch.micro as u64, run.batch.global());
            let problem = format!("{epochs} x {samples} samples do not fill one batch of {batch}");
            return Err(Error::input(config.origin("train_epochs"), problem));
        }
        Ok(Some(steps))
    }

    /// Reads the first training batches of examples. A bad one is left for its step to report.
    fn fullest(&self, run: &Run, steps: Option<u64>) -> Option<Fullest> {
        let (samples, batch) = (self.train.samples(), run.batch);
        samples.has_epochs().then_some(())?;
        let all = steps.unwrap_or(run.steps.train).saturating_mul(batch.accumulation as u64);
        let read = all.min(SURVEYED_TOKENS.div_ceil((batch.micro * batch.seq_length) as u64));
        let mut fullest = Fullest::default();
        for index in 0..read {
            let MicroBatch { length, counted, .. } = self.train.get(index).ok()?;
            let counts = counted.chunks(length).map(|it| it.iter().filter(|&&it| it).count());
            fullest.length = fullest.length.max(length);
            fullest.counted_in_sample = counts.clone().fold(fullest.counted_in_sample, usize::max);
            fullest.counted_in_batch = fullest.counted_in_batch.max(counts.sum());
        }
        // One long example among those that were not read would fill its batch.
        let has_seen_all = read >= all.min(self.train.period());
        Some(if has_seen_all { fullest } else { Fullest { length: batch.seq_length, ..fullest } })
    }

    /// The samples of training, and then any that are held out.
    pub fn orders(&self) -> impl Iterator<Item = &Arc<MicroBatches>> {
        [&self.train].into_iter().chain(&self.valid).chain(&self.test)
    }

    pub(crate) fn draw(&self, config: &Config) -> Result<(), Error> {
        let drawn = self.orders().try_for_each(|batches| batches.samples().draw());
        drawn.map_err(blame(config, "train_iters"))
    }

    /// Both fingerprints, and that of what the tokens stand for.
    pub fn whole_fingerprint(&self) -> String {
        let Self { fingerprint, valid_fingerprint, tokenizer, .. } = self;
        format!("{fingerprint} {valid_fingerprint} {}", tokenizer.fingerprint())
    }
}

pub(crate) fn tokenizer_of(config: &Config, run: &Run) -> Result<Tokenizer, Error> {
    open_tokenizer(&run.data.tokenizer).map_err(|error| {
        let key = match &run.data.tokenizer {
            neox_config::Tokenizer::Gpt2 { vocab, merges }
                if vocab.is_file() && !merges.is_file() =>
            {
                "merge_file"
            }
            _ => "vocab_file",
        };
        Error::input(config.origin(key), error)
    })
}
