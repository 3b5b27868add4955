//! Upstream's keys for generating text.

use std::path::PathBuf;

use serde_json::Value;

use crate::reader::{Bounds, MAX_SIZE, Reader};
use crate::{Config, Error, StepChoice};

/// What `neox8 generate` is asked to do.
#[derive(Clone, Debug, PartialEq)]
pub struct Generation {
    /// The model, unless the command line names one.
    pub load: Option<PathBuf>,
    /// The step to take from a run folder, in place of its newest.
    pub iteration: Option<StepChoice>,
    /// Where the prompts come from.
    pub prompts: Prompts,
    /// What ends a prompt, in a file or at the keyboard; never empty.
    pub prompt_end: String,
    /// How many texts to generate without a prompt.
    pub samples: u64,
    /// The JSON Lines file of results, if one is named.
    pub output: Option<PathBuf>,
    /// How each text is generated.
    pub decoding: Decoding,
    /// What the user should be told, such as the keys without effect.
    pub notes: Vec<String>,
}

/// Upstream's `text_gen_type`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Prompts {
    /// There are none: each text starts a document.
    Unconditional,
    /// They are in this file.
    File(PathBuf),
    /// They are typed.
    Interactive,
}

/// How texts are generated. The default is upstream's: 64 tokens, greedily.
#[derive(Clone, Debug, PartialEq)]
pub struct Decoding {
    /// The most new tokens.
    pub max_tokens: usize,
    /// The most tokens, prompt included, if the model's own limit is not to be the only one.
    pub max_length: Option<usize>,
    /// A text ends before the first of these. None is empty.
    pub stop_strings: Vec<String>,
    /// Above 1, the tokens of the prompt and of the text so far become less likely. Positive.
    pub repetition_penalty: f64,
    /// How each token is chosen.
    pub sampling: Sampling,
    /// Seeds the draws.
    pub seed: u32,
    /// Whether each token takes a whole forward pass, with no cache of keys and values.
    pub recompute: bool,
    /// Whether the result holds the logits of each token.
    pub return_logits: bool,
    /// The most texts that are decoded together, if the generator is not to choose.
    pub batch_size: Option<usize>,
}

impl Decoding {
    /// The largest [`batch_size`](Self::batch_size). A pass holds a row of logits for each text.
    pub const MAX_BATCH_SIZE: u16 = 1024;
}

impl Default for Decoding {
    fn default() -> Self {
        Self {
            max_tokens: 64,
            max_length: None,
            stop_strings: Vec::new(),
            repetition_penalty: 1.0,
            sampling: Sampling::default(),
            seed: 1234,
            recompute: false,
            return_logits: false,
            batch_size: None,
        }
    }
}

/// Three steps that shape the distribution of the next token, in this order. 0 leaves a step out,
/// and with all three out the likeliest token is taken.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampling {
    /// Divides the logits.
    pub temperature: f64,
    /// Keeps this many of the likeliest tokens, and any that tie with the last.
    pub top_k: usize,
    /// Keeps the likeliest tokens, up to the one that takes their probability past this.
    pub top_p: f64,
}

impl Config {
    /// Checks every key's name, and reads those of generation. No key of training is needed.
    pub fn generation(&self) -> Result<Generation, Error> {
        let mut keys = Reader::new(self)?;
        let prompts = prompts(&mut keys)?;
        let unconditional = prompts == Prompts::Unconditional;
        let samples = keys.effective_if(unconditional, |keys| keys.count("num_samples"))?;
        let prompt_end = keys.parse("prompt_end", "a text that is not empty", filled)?;
        let mut generation = Generation {
            load: keys.path("load")?,
            iteration: crate::resolve::start::step(&mut keys)?,
            prompts,
            prompt_end: prompt_end.unwrap_or("\n").to_owned(),
            samples: samples.unwrap_or(1),
            output: keys.path("sample_output_file")?,
            decoding: decoding(&mut keys)?,
            notes: self.merge_notes.clone(),
        };
        generation.notes.extend(keys.summary());
        Ok(generation)
    }
}

fn prompts(keys: &mut Reader) -> Result<Prompts, Error> {
    const FILE: &str = "sample_input_file";
    let in_file = Prompts::File(PathBuf::new());
    let kinds = [
        ("unconditional", Prompts::Unconditional),
        ("input-file", in_file.clone()),
        ("interactive", Prompts::Interactive),
    ];
    let default = if keys.config.is_set(FILE) { in_file } else { Prompts::Unconditional };
    Ok(match keys.choice("text_gen_type", &kinds)?.unwrap_or(default) {
        Prompts::File(_) => Prompts::File(keys.path(FILE)?.ok_or_else(|| keys.missing(FILE))?),
        other => other,
    })
}

fn decoding(keys: &mut Reader) -> Result<Decoding, Error> {
    let default = Decoding::default();
    let max_tokens = match keys.whole("maximum_tokens", 0..=MAX_SIZE)? {
        None => default.max_tokens,
        // Upstream takes 0 for no limit.
        Some(0) => usize::MAX,
        Some(tokens) => tokens as usize,
    };
    let stop_strings =
        keys.parse("stop_strings", "a text that is not empty, or a list of such", |value| {
            let texts = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            texts.iter().map(|text| filled(text).map(str::to_owned)).collect()
        })?;
    let penalty = keys.number("repetition_penalty", Bounds::Positive)?;
    let batch_size = keys.whole("generation_batch_size", 1..=Decoding::MAX_BATCH_SIZE)?;
    Ok(Decoding {
        max_tokens,
        max_length: keys.size("seq_length")?,
        stop_strings: stop_strings.unwrap_or_default(),
        repetition_penalty: penalty.unwrap_or(default.repetition_penalty),
        sampling: Sampling {
            temperature: keys.number("temperature", Bounds::NonNegative)?.unwrap_or(0.0),
            top_k: keys.whole("top_k", 0..=MAX_SIZE)?.unwrap_or(0) as usize,
            top_p: keys.number("top_p", Bounds::Fraction)?.unwrap_or(0.0),
        },
        seed: keys.whole("seed", 0..=u32::MAX)?.unwrap_or(default.seed),
        recompute: keys.flag("recompute")?,
        return_logits: keys.flag("return_logits")?,
        batch_size: batch_size.map(usize::from),
    })
}

fn filled(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}
