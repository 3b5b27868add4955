//! `manifest.json`: what a checkpoint holds, and whether a run may continue from it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use burn_lowbit::{Header, StateFormat};
use neox_config::{Batch, Config, Model, Positions, Precision, Run, Schedule, ScheduleChange};
use serde::{Deserialize, Serialize};

use super::Checkpoint;
use crate::data::RunData;
use crate::{Error, optimizer};

pub(super) const FORMAT_VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub format_version: u32,
    pub step: u64,
    pub skips_in_a_row: u32,
    #[serde(flatten)]
    pub description: Description,
    pub files: BTreeMap<String, Checksum>,
    pub optimizer: Header,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Checksum {
    bytes: u64,
    crc32: u32,
}

impl Checksum {
    pub fn of(path: &Path) -> io::Result<Self> {
        let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
        let (mut hasher, mut bytes) = (crc32fast::Hasher::new(), 0);
        loop {
            let piece = reader.fill_buf()?;
            let length = piece.len();
            if length == 0 {
                return Ok(Self { bytes, crc32: hasher.finalize() });
            }
            hasher.update(piece);
            bytes += length as u64;
            reader.consume(length);
        }
    }
}

/// The settings that a checkpoint's numbers depend on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Description {
    weight_format: String,
    state_format: StateFormat,
    block_size: usize,
    model: Model,
    pub vocab: usize,
    tokenizer_fingerprint: String,
    pub schedule: Schedule,
    batch: Batch,
    seed: u32,
    data_fingerprint: String,
    split: [f64; 3],
    /// The order of samples depends on how many there are.
    training_samples: u64,
}

impl Description {
    pub fn new(run: &Run, data: &RunData) -> Self {
        let optimizer = optimizer::config(run);
        let weight_format = match run.precision {
            Precision::Fp32 => "fp32".to_owned(),
            Precision::Fp16(_) => format!("fp16+{}", optimizer.weights),
            Precision::Bf16 => format!("bf16+{}", optimizer.weights),
        };
        Self {
            weight_format,
            state_format: optimizer.state,
            block_size: optimizer.block_size,
            model: run.model.clone(),
            vocab: run.model.padded_vocab(data.tokenizer.vocab_size()),
            tokenizer_fingerprint: data.tokenizer.fingerprint(),
            schedule: run.schedule,
            batch: run.batch,
            seed: run.seed,
            data_fingerprint: data.corpus.fingerprint(),
            split: run.data.split,
            training_samples: data.train.len(),
        }
    }

    /// Compares this run with the one that wrote `checkpoint`. A change that would give its
    /// numbers another meaning is refused by key; the others come back as notes.
    pub fn reconcile(
        &mut self,
        checkpoint: &Checkpoint,
        on_schedule_change: ScheduleChange,
        config: &Config,
    ) -> Result<Vec<String>, Error> {
        let (saved, folder) = (&checkpoint.manifest.description, checkpoint.folder.display());
        if saved.tokenizer_fingerprint != self.tokenizer_fingerprint {
            let problem = format!("{folder} was trained with another tokenizer");
            return Err(Error::input(config.origin("vocab_file"), problem));
        }
        for ((key, now), (_, then)) in
            self.fixed_settings(config).into_iter().zip(saved.fixed_settings(config))
        {
            if now != then {
                let problem = format!(
                    "this run has {now}, but {folder} has {then}; restore it, or use another folder"
                );
                return Err(Error::input(config.origin(key), problem));
            }
        }

        let mut notes = Vec::new();
        if self.schedule != saved.schedule {
            let (now, then) = (describe(&self.schedule), describe(&saved.schedule));
            match on_schedule_change {
                ScheduleChange::Refuse => {
                    let problem = format!(
                        "the learning rate schedule is now ({now}), but {folder} has ({then}); \
                         set `override_lr_scheduler` or `use_checkpoint_lr_scheduler` to true to choose"
                    );
                    return Err(Error::input(
                        config.origin(changed_key(&self.schedule, &saved.schedule)),
                        problem,
                    ));
                }
                ScheduleChange::UseConfig => {
                    notes.push(format!("the learning rate schedule changes to ({now})"))
                }
                ScheduleChange::UseCheckpoint => {
                    notes.push(format!("keeping the checkpoint's learning rate schedule ({then})"));
                    self.schedule = saved.schedule;
                }
            }
        }
        let reordering = [
            (self.data_fingerprint != saved.data_fingerprint, "the data"),
            (self.split != saved.split, "`split`"),
            (self.seed != saved.seed, "`seed`"),
            (self.batch != saved.batch, "the batch"),
            (self.training_samples != saved.training_samples, "the number of samples"),
        ];
        if let Some((_, what)) = reordering.iter().find(|(changed, _)| *changed) {
            notes.push(format!("{what} changed since the checkpoint, so samples come in another order and may repeat"));
        }
        Ok(notes)
    }

    /// What a resumed run may not change, each with the key that decides it.
    ///
    /// The optimizer checks the rest itself, parameter by parameter.
    fn fixed_settings(&self, config: &Config) -> [(&'static str, String); 18] {
        let model = &self.model;
        let given = |key, otherwise| if config.is_set(key) { key } else { otherwise };
        let blocks = match self.state_format {
            StateFormat::Float32 => "no blocks".to_owned(),
            _ => format!("blocks of {}", self.block_size),
        };
        let (positions, dims, base) = match model.positions {
            Positions::None => ("no", 0, 0.0),
            Positions::Learned => ("learned", 0, 0.0),
            Positions::Sinusoidal => ("sinusoidal", 0, 0.0),
            Positions::Alibi => ("ALiBi", 0, 0.0),
            Positions::Rotary { dims, base } => ("rotary", dims, base),
        };
        [
            (given("quantization.weights", "precision"), format!("{} weights", self.weight_format)),
            (
                given("quantization.state", "use_bnb_optimizer"),
                format!("{} optimizer state", self.state_format),
            ),
            ("quantization.block_size", blocks),
            (
                "quantization.stable_embedding",
                format!("stable token table {}", model.stable_tokens),
            ),
            ("num_layers", format!("{} layers", model.layers)),
            ("hidden_size", format!("hidden size {}", model.hidden)),
            ("num_attention_heads", format!("{} heads", model.heads)),
            ("intermediate_size", format!("MLP width {}", model.intermediate)),
            ("max_position_embeddings", format!("{} positions", model.max_positions)),
            ("make_vocab_size_divisible_by", format!("{} embedding rows", self.vocab)),
            ("pos_emb", format!("{positions} position embeddings")),
            ("use_bnb_optimizer", format!("stable position table {}", model.stable_positions)),
            ("rotary_pct", format!("{dims} rotary dimensions")),
            ("rotary_emb_base", format!("rotary base {base}")),
            ("gpt_j_residual", format!("parallel residual {}", model.parallel_residual)),
            ("no_weight_tying", format!("tied head {}", model.tied_head)),
            ("bias_gelu_fusion", format!("activation {:?}", model.activation)),
            ("layernorm_epsilon", format!("norm epsilon {:e}", model.norm_epsilon)),
        ]
    }
}

fn describe(schedule: &Schedule) -> String {
    let Schedule { lr, min_lr, warmup_steps, decay_steps, decay } = schedule;
    format!("lr {lr}, warm-up {warmup_steps} steps, {decay:?} to {min_lr} at step {decay_steps}")
}

fn changed_key(now: &Schedule, then: &Schedule) -> &'static str {
    let keys = [
        (now.lr != then.lr, "optimizer"),
        (now.min_lr != then.min_lr, "min_lr"),
        (now.decay != then.decay, "lr_decay_style"),
        (now.decay_steps != then.decay_steps, "train_iters"),
    ];
    keys.iter().find(|(changed, _)| *changed).map_or("warmup", |(_, key)| key)
}
