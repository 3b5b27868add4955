//! The flags of `neox8 generate`, and how they combine with upstream's keys.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Args, value_parser};
use neox_config::{Config, Decoding, Generation, Prompts, Sources};
use neox_data::{Fields, Style, Tokenizer};
use neox_store::Pretrained;

use crate::config_args::{non_negative, typed_path};
use crate::form_args::FormArgs;
use crate::model_args::{Placement, Version};
use crate::output::{Failure, note};

const FORM: &str = "The form of prompts (by default, that in which a run was trained)";
const SAMPLING: &str = "Sampling (greedy unless one of the first three is above 0)";
const UPSTREAM: &str = "GPT-NeoX's generation keys (flags win over them)";

#[derive(Args)]
#[command(group = ArgGroup::new("source"))]
pub struct GenerateArgs {
    /// A run folder, one checkpoint, a Hugging Face folder or a hub name. A config's `load` may
    /// name it instead.
    model: Option<PathBuf>,
    /// GPT-NeoX config files, such as text_generation.yml.
    #[arg(value_name = "CONFIG")]
    bare: Vec<PathBuf>,
    /// The text to continue, or to answer.
    #[arg(long, value_name = "TEXT", group = "source", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A text file with a prompt on each line, or any file of records that --data takes.
    #[arg(long, value_name = "FILE", group = "source", value_parser = typed_path())]
    prompts: Option<PathBuf>,
    /// Read prompts from standard input until it ends.
    #[arg(long, group = "source")]
    interactive: bool,
    /// How many texts to generate from --prompt, or from no prompt [default: 1].
    #[arg(long, value_name = "N", conflicts_with_all = ["prompts", "interactive"])]
    num_samples: Option<NonZeroU64>,
    /// The most new tokens in a text [default: 64, or 512 for an answer].
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,
    /// End a text before this string. Repeatable.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// How many texts to decode together [default: 64, or fewer if their cache could pass 1 GiB].
    #[arg(long, value_name = "N")]
    #[arg(value_parser = value_parser!(u16).range(1..=i64::from(Decoding::MAX_BATCH_SIZE)))]
    batch_size: Option<u16>,
    /// Also write each text as a line of JSON [default: samples.txt, or none with --prompt or
    /// --interactive].
    #[arg(long, value_name = "FILE", value_parser = typed_path())]
    output: Option<PathBuf>,
    #[command(flatten)]
    placement: Placement,
    #[command(flatten)]
    version: Version,
    #[command(flatten)]
    prompting: Prompting,
    #[command(flatten)]
    sampling: SamplingArgs,

    /// Config files, after a flag; these come before the bare ones.
    #[arg(short = 'f', long = "file", value_name = "CONFIG", num_args = 1.., help_heading = UPSTREAM)]
    flagged: Vec<PathBuf>,
    /// The folder that the config files are in.
    #[arg(short = 'd', long, alias = "conf_dir", value_name = "DIR", help_heading = UPSTREAM)]
    conf_dir: Option<PathBuf>,
    /// Override a key, such as recompute=true. Values are YAML. Repeatable.
    #[arg(long, value_name = "KEY=VALUE", help_heading = UPSTREAM)]
    set: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = FORM)]
pub struct Prompting {
    /// Put each prompt through the model's chat template. With --interactive, keep the conversation.
    #[arg(long)]
    pub chat: bool,
    /// A system turn for the chat template.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Send each prompt as it is, whatever form the model was trained in.
    #[arg(long, conflicts_with_all = ["chat", "system", "prompt_template", "chat_template"])]
    raw: bool,
    #[command(flatten)]
    form: FormArgs,
}

impl Prompting {
    /// The first flag that means nothing without a prompt, if one is given.
    fn needs_prompts(&self) -> Option<&'static str> {
        let flags = [
            ("--chat", self.chat),
            ("--system", self.system.is_some()),
            ("--prompt-template", self.form.prompt_template.is_some()),
            ("--chat-template", self.form.chat_template.is_some()),
        ];
        flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }

    /// How to read prompts and put them to the model.
    pub fn fields(&self, model: &Pretrained, tokenizer: &Tokenizer) -> Result<Fields, Failure> {
        let Fields { names, mut form, .. } =
            self.form.fields(model.prompt_form(tokenizer), tokenizer)?;
        if self.raw {
            (form.style, form.prompt_template) = (Some(Style::Joined), None);
        } else if self.chat || self.system.is_some() {
            match form.style {
                Some(Style::Chat | Style::Prerendered) => {}
                Some(Style::Joined) => note(
                    "this model's form joins prompts and answers as they are, and so does its chat; \
                     for turns, give --chat-template",
                ),
                None if tokenizer.has_chat_template() => {}
                None => note("the model has no chat template, so it gets the plain built-in one"),
            }
            form.style = form.style.filter(|&it| it == Style::Joined).or(Some(Style::Chat));
        }
        form.system = self.system.clone();
        Ok(Fields { names, form, answers_are_optional: true, ..Fields::default() })
    }
}

#[derive(Args)]
#[command(next_help_heading = SAMPLING)]
struct SamplingArgs {
    /// Divide the logits by this.
    #[arg(long, value_name = "T", value_parser = non_negative, allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Draw from this many of the likeliest tokens.
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the likeliest tokens that together have this probability.
    #[arg(long, value_name = "P", value_parser = fraction, allow_negative_numbers = true)]
    top_p: Option<f64>,
    /// Above 1, make the tokens of the prompt and of the text so far less likely [default: 1].
    #[arg(long, value_name = "X", value_parser = positive, allow_negative_numbers = true)]
    repetition_penalty: Option<f64>,
    /// The same seed gives the same texts [default: 1234].
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
}

/// What the flags and the configs ask for together.
pub struct Request {
    pub pretrained: Pretrained,
    pub placement: Placement,
    /// If given, it stands in for the empty prompt of [`Prompts::Unconditional`].
    pub prompt: Option<String>,
    pub prompting: Prompting,
    pub generation: Generation,
    /// Whether `max_tokens` was asked for, and is not just the default.
    pub has_length: bool,
}

impl GenerateArgs {
    pub fn resolve(mut self) -> Result<Request, Failure> {
        let is_text = |path: &&PathBuf| {
            !is_config(path)
                && self.conf_dir.is_none()
                && !path.with_added_extension("yml").exists()
        };
        if let Some(text) = self.bare.iter().find(is_text) {
            return Err(Failure::BadInput(format!(
                "{text:?} is no config file; a prompt goes after --prompt"
            )));
        }
        crate::devices::check(self.placement.device)?;
        let first = self.model.take_if(|path| is_config(path));
        let files = self.flagged.into_iter().chain(first).chain(self.bare).collect();
        let sources =
            Sources { files, conf_dir: self.conf_dir, set: self.set, ..Sources::default() };
        let config = Config::load(&sources)?;
        let mut generation = config.generation()?;

        if self.prompt.is_some() {
            (generation.prompts, generation.samples) = (Prompts::Unconditional, 1);
        } else if self.interactive {
            generation.prompts = Prompts::Interactive;
        } else if let Some(path) = self.prompts {
            generation.prompts = Prompts::File(path);
        }
        if self.num_samples.is_some() && generation.prompts != Prompts::Unconditional {
            let problem = "--num-samples: the config reads prompts, and each gets one text";
            return Err(Failure::BadInput(problem.to_owned()));
        }
        let has_prompts = self.prompt.is_some() || generation.prompts != Prompts::Unconditional;
        if let Some(flag) = self.prompting.needs_prompts().filter(|_| !has_prompts) {
            let problem = format!("{flag} needs --prompt, --prompts or --interactive");
            return Err(Failure::BadInput(problem));
        }
        if self.prompting.form.fields.is_some() && !matches!(generation.prompts, Prompts::File(_)) {
            return Err(Failure::BadInput("--fields needs --prompts".to_owned()));
        }
        let has_length = self.max_tokens.is_some() || config.is_set("maximum_tokens");
        replace(&mut generation.samples, self.num_samples.map(NonZeroU64::get));
        replace(&mut generation.decoding.max_tokens, self.max_tokens.map(NonZeroUsize::get));
        let decoding = &mut generation.decoding;
        replace(&mut decoding.stop_strings, Some(self.stop).filter(|stops| !stops.is_empty()));
        decoding.batch_size = self.batch_size.map(usize::from).or(decoding.batch_size);
        generation.output = self.output.or(generation.output);
        self.sampling.apply(&mut generation.decoding);

        let name = self.model.or(generation.load.clone()).ok_or_else(|| {
            Failure::BadInput("no model: give MODEL, or set `load` in a config".to_owned())
        })?;
        self.version.step = self.version.step.or(generation.iteration);
        let pretrained = self.version.open(&name)?;
        generation.notes.extend(pretrained.check(&config)?);
        let Self { placement, prompt, prompting, .. } = self;
        Ok(Request { pretrained, placement, prompt, prompting, generation, has_length })
    }
}

impl SamplingArgs {
    fn apply(self, decoding: &mut Decoding) {
        replace(&mut decoding.sampling.temperature, self.temperature);
        replace(&mut decoding.sampling.top_k, self.top_k);
        replace(&mut decoding.sampling.top_p, self.top_p);
        replace(&mut decoding.repetition_penalty, self.repetition_penalty);
        replace(&mut decoding.seed, self.seed);
    }
}

fn replace<T>(setting: &mut T, flag: Option<T>) {
    if let Some(value) = flag {
        *setting = value;
    }
}

fn is_config(path: &Path) -> bool {
    let extension = path.extension().and_then(|extension| extension.to_str());
    matches!(extension, Some("yml" | "yaml" | "json")) && !path.is_dir()
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    non_negative(text).ok().filter(|&share| share <= 1.0).ok_or("expected a number from 0 to 1")
}

/// It is applied in FP32, where 1e-60 is 0.
fn positive(text: &str) -> Result<f64, &'static str> {
    let fits = |&number: &f64| number as f32 > 0.0 && (number as f32).is_finite();
    text.parse().ok().filter(fits).ok_or("expected an FP32 number above 0")
}
