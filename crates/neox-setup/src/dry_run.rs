//! A run's plan from a config whose data, tokenizer and device need not be here.

use std::path::Path;

use indicatif::HumanCount;
use neox_config::{Config, Run, Survey};
use neox_data::{Hub, Tokenizer};
use neox_device::{DeviceChoice, host_capacity};
use neox_plan::{Advice, Plan};
use neox_store::{Error, Needs, open_tokenizer};

use crate::data::{Purpose, RunData};
use crate::fit::Budget;
use crate::setup::blame;
use crate::{MemoryLimit, Setup};

/// For each `tokenizer_type`, the tokenizer that GPT-NeoX's own configs mean by it, and its entries.
/// The first is the default.
const USUAL_TOKENIZERS: [(&str, &str, usize); 5] = [
    ("GPT2BPETokenizer", "GPT-2's", 50_257),
    ("HFGPT2Tokenizer", "GPT-2's", 50_257),
    ("HFTokenizer", "GPT-NeoX-20B's and Pythia's", 50_277),
    ("SPMTokenizer", "Llama's and Mistral's", 32_000),
    ("TiktokenTokenizer", "cl100k_base", 100_277),
];

/// The data refuses to order more samples than this.
const MOST_SAMPLES: u64 = 1 << 30;

/// A config that has been checked and planned as `train` would, whose data need not be here.
///
/// Only a base model that is named on the hub needs the network, for its description and tokenizer.
pub struct DryRun {
    setup: Setup,
    vocab: usize,
    is_vocab_assumed: bool,
    device: DeviceChoice,
    plan: Plan,
}

impl DryRun {
    /// Plans for `device`, without opening it. `entries` is the size of the tokenizer. Without it,
    /// the tokenizer is read if it is on this machine, and else taken to be the usual one. What
    /// the config leaves to `auto` is chosen to fit `limit`.
    pub fn new(
        config: &Config,
        device: DeviceChoice,
        entries: Option<usize>,
        limit: MemoryLimit,
    ) -> Result<Self, Error> {
        let (mut setup, names_tokenizer) = resolve(config)?;
        let (mut is_vocab_assumed, mut tokenizer) = (false, None);
        let vocab = match (&setup.weights, entries) {
            (Some(model), Some(entries)) if entries > model.vocab() => {
                let problem = format!("{} has rows for only {}", model.name(), model.vocab());
                return Err(Error::input("--vocab", problem));
            }
            (Some(model), _) => model.vocab(),
            (None, Some(entries)) => setup.run.model.padded_vocab(entries),
            (None, None) => {
                tokenizer = if names_tokenizer { local_tokenizer(&setup)? } else { None };
                let found = tokenizer.as_ref().map(Tokenizer::vocab_size);
                is_vocab_assumed = found.is_none();
                let entries = found.unwrap_or_else(|| assume_entries(config, &mut setup.notes));
                setup.run.model.padded_vocab(entries)
            }
        };
        let device = device.built_in();
        if device.favors_bf16() {
            setup.prefer_bf16()?;
        }
        let capacity = host_capacity().filter(|_| device.uses_host_memory());
        let bytes = limit.room(device, capacity, setup.run.parallel.ranks());
        let budget = Budget { vocab, device, bytes };
        if !(names_data(config) && survey(&mut setup, (tokenizer, names_tokenizer), budget)) {
            let samples = setup.run.steps.train * setup.run.batch.global() as u64;
            let order_bytes = size_of::<u32>() as u64 * samples.min(MOST_SAMPLES);
            setup.take_survey(Survey { order_bytes, ..Survey::default() })?;
            budget.fit(&mut setup, None)?;
        }
        let plan = setup.plan(&setup.run, vocab, device)?;
        Ok(Self { setup, vocab, is_vocab_assumed, device, plan })
    }

    /// The run's description. Where the config names no data or tokenizer, it has stand-ins.
    pub fn run(&self) -> &Run {
        &self.setup.run
    }

    /// The rows of the token table, padding included.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// Whether those are a guess, which a [note](Self::notes) explains.
    pub fn is_vocab_assumed(&self) -> bool {
        self.is_vocab_assumed
    }

    /// The device that the plan is for.
    pub fn device(&self) -> DeviceChoice {
        self.device
    }

    /// Lines for the user: what was assumed, and what `train` would say of the config.
    pub fn notes(&self) -> impl Iterator<Item = &str> {
        self.setup.run.notes.iter().chain(&self.setup.notes).map(String::as_str)
    }

    /// The run's plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Its [alternatives](Plan::alternatives).
    pub fn alternatives(&self) -> Vec<Plan> {
        Plan::alternatives(self.run(), self.vocab, self.device)
    }

    /// Settings that bring the run within `limit` bytes and keep its global batch, least harmful
    /// first. There are none if it fits as it is, or if nothing helps.
    pub fn advice(&self, limit: u64) -> Result<Vec<Advice>, Error> {
        if self.plan.memory.total() <= limit {
            return Ok(Vec::new());
        }
        Ok(self.setup.advisor(self.vocab, self.device).within(limit)?)
    }
}

/// Has the data say how long the samples are and how large their order is, or notes why it cannot.
fn survey(
    setup: &mut Setup,
    (opened, is_named): (Option<Tokenizer>, bool),
    budget: Budget,
) -> bool {
    let tokenizer = match opened {
        None if is_named => local_tokenizer(setup),
        opened => Ok(opened),
    };
    let cause = match tokenizer {
        Ok(Some(tokenizer)) => match RunData::open(setup, tokenizer, Purpose::Plan, Some(budget)) {
            Ok(_) => return true,
            Err(error) => error.to_string(),
        },
        Ok(None) => "its tokenizer is not here".to_owned(),
        Err(error) => error.to_string(),
    };
    setup.notes.push(format!(
        "this plan has not seen the data ({cause}); long examples, or many short documents in a \
         long run, will add to it"
    ));
    false
}

/// The run, with stand-ins for what only training needs, and whether its tokenizer is its own.
fn resolve(config: &Config) -> Result<(Setup, bool), Error> {
    let (mut settings, mut notes) = (Vec::new(), Vec::new());
    if !names_data(config) {
        settings.push("data_path=unread");
    }
    // Published configs name models on their authors' machines.
    if let Some(base) = config.with_settings(&settings)?.start()?.base
        && config.is_from_file("load")
        && config.base_origin() == config.origin("load")
        && Path::new(&base.name).has_root()
        && !Path::new(&base.name).exists()
    {
        settings.extend(["load=null", "finetune=null"]);
        let origin = config.base_origin();
        notes.push(format!("{origin}: {} is not here, so the config gives the shape", base.name));
    }
    let config = config.with_settings(&settings)?;
    let set_up = |config: &Config| Setup::new(config, Needs::Description);
    let (mut setup, names_tokenizer) = match set_up(&config) {
        Err(Error::Config(neox_config::Error::NoTokenizer { .. })) => {
            (set_up(&config.with_settings(&["tokenizer_type=CharLevelTokenizer"])?)?, false)
        }
        setup => (setup?, true),
    };
    setup.notes.extend(notes);
    Ok((setup, names_tokenizer))
}

fn names_data(config: &Config) -> bool {
    ["data_path", "train_data_paths", "pos_train_data_paths"].iter().any(|key| config.is_set(key))
}

/// The run's tokenizer, unless it would have to be fetched.
fn local_tokenizer(Setup { config, run, .. }: &Setup) -> Result<Option<Tokenizer>, Error> {
    use neox_config::Tokenizer::{Gpt2, Hub as OnHub, Json, SentencePiece};
    let opened = match &run.data.tokenizer {
        OnHub(name) => {
            match Hub::from_env().and_then(|hub| Tokenizer::from_hub(&hub.offline(), name)) {
                Err(neox_data::Error::Download { .. }) => return Ok(None),
                opened => opened,
            }
        }
        // A path on the command line is meant for this machine.
        Gpt2 { vocab: path, .. } | Json(path) | SentencePiece(path)
            if !path.exists() && config.is_from_file("vocab_file") =>
        {
            return Ok(None);
        }
        source => open_tokenizer(source),
    };
    opened.map(Some).map_err(blame(config, "vocab_file"))
}

fn assume_entries(config: &Config, notes: &mut Vec<String>) -> usize {
    let keys = config.to_json();
    let kind = keys["tokenizer_type"].as_str().unwrap_or_default();
    let usual = USUAL_TOKENIZERS.iter().find(|(name, ..)| name.eq_ignore_ascii_case(kind));
    let &(_, whose, entries) = usual.unwrap_or(&USUAL_TOKENIZERS[0]);
    notes.push(format!(
        "the tokenizer is not here, so this assumes {whose}, with {} entries; \
         for another, give --vocab N or a local --tokenizer",
        HumanCount(entries as u64)
    ));
    entries
}
