//! What the benchmarks share: run descriptions and batches.

use std::path::Path;

use burn::tensor::Device;
use neox_config::{Config, Run, Sources};
use neox_data::Corpus;
use neox_model::{RandomKey, TokenBatch};

/// A benchmark's result. Its runs may be on several threads.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// GPT-NeoX's and Pythia's padded vocabulary.
pub const VOCAB: usize = 50_304;

/// The 125M shape, with 162 million parameters.
pub const BNB_125M: &str = include_str!("../configs/bnb_125M.yml");
/// A model that takes a thousand steps in a minute, in FP32 with 32-bit Adam.
pub const SMALL: &str = include_str!("small.yml");

/// Overrides that turn any config into one of each precision.
pub const FP32: &str = "precision=fp32 fp16=null";
/// See [`FP32`].
pub const FP16: &str = "precision=fp16";
/// See [`FP32`].
pub const BF16: &str = "precision=bfloat16 fp16=null ";

/// The run that `config` describes, under `KEY=VALUE` overrides with spaces between them.
pub fn run(config: &str, overrides: &[&str]) -> Result<Run> {
    let sources = Sources {
        set: overrides.iter().flat_map(|set| set.split_whitespace()).map(Into::into).collect(),
        // A run must name these. The benchmarks bring their own tokens, so neither is opened.
        data: vec!["unused".into()],
        tokenizer: Some("bytes".to_owned()),
        ..Sources::default()
    };
    Ok(Config::load_text("the benchmark's config", config, &sources)?.run()?)
}

/// Sequences of random tokens.
pub fn random_batch(samples: usize, positions: usize, seed: u64, device: &Device) -> TokenBatch {
    let token = |i| (RandomKey::new(seed).bits(i) % VOCAB as u64) as u32;
    let tokens: Vec<_> = (0..(samples * (positions + 1)) as u64).map(token).collect();
    TokenBatch::new(&tokens, positions, device)
}

/// The Pythia tokens of WikiText-2's `test` or `valid` part.
pub fn wikitext(part: &str) -> Result<Vec<u32>> {
    let folder = std::env::var_os("NEOX8_SHARED_DATA")
        .ok_or("set NEOX8_SHARED_DATA to the folder that docs/testing.md describes")?;
    tokens_of(&Path::new(&folder).join(format!("wikitext-2/{part}_text_document")))
}

/// All that the `.bin` and `.idx` files at `prefix` hold.
pub fn tokens_of(prefix: &Path) -> Result<Vec<u32>> {
    let corpus = Corpus::open(prefix)?;
    let documents = (0..corpus.documents()).map(|index| corpus.document(index));
    Ok(documents.collect::<neox_data::Result<Vec<_>>>()?.concat())
}

/// The micro batch of `run` at `step`: windows of `tokens` at random offsets.
pub fn windows(tokens: &[u32], run: &Run, step: u64, device: &Device) -> TokenBatch {
    let (key, positions) = (RandomKey::new(run.seed.into()).child(step), run.batch.seq_length);
    let window = |index| {
        let start = key.bits(index as u64) as usize % (tokens.len() - positions);
        &tokens[start..=start + positions]
    };
    let samples: Vec<_> = (0..run.batch.micro).map(window).collect();
    TokenBatch::new(&samples.concat(), positions, device)
}
