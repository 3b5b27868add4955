//! Settings that bring a run within a limit. None changes the model's shape or the global batch.

use indicatif::HumanBytes;
use neox_config::{Batch, Config, Error, Precision, Recomputation, Run, StateFormat, WeightFormat};
use neox_device::DeviceChoice;
use serde::Serialize;

use crate::Plan;
use crate::fit::{leaves_room, micro_batches, step_time};
use crate::state::State;

const MICRO: &str = "train_micro_batch_size_per_gpu";
const ACCUMULATION: &str = "gradient_accumulation_steps";
const MOST_CHOICES: usize = 3;

/// One way to make a run fit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// What changes, in words.
    pub changes: String,
    /// The `KEY=VALUE` of each `--set`.
    pub settings: Vec<String>,
    /// The plan's peak with them.
    pub peak_bytes: u64,
}

impl Advice {
    /// A list of choices as the user reads it, with flags that are ready to paste.
    pub fn describe(choices: &[Self]) -> String {
        if choices.is_empty() {
            return "No settings make it fit without changing the model or `seq_length`."
                .to_owned();
        }
        let mut text =
            "These settings fit and keep the global batch, least harmful first:".to_owned();
        for (Self { changes, settings, peak_bytes }, number) in choices.iter().zip(1..) {
            let (peak, flags) = (HumanBytes(*peak_bytes), settings.join(" --set "));
            text += &format!("\n  {number}. {peak} with {changes}\n     --set {flags}");
        }
        text
    }
}

/// A cheaper format.
struct Economy {
    applies: fn(&Run) -> bool,
    setting: &'static str,
    change: &'static str,
    /// Offered only when nothing before it fits.
    is_last_resort: bool,
}

/// Least harmful first. Each comes on top of those before it.
const ECONOMIES: [Economy; 7] = [
    Economy {
        applies: |run| run.optimizer.state == StateFormat::Float32,
        setting: "quantization.state=8bit",
        change: "8-bit optimizer state",
        is_last_resort: false,
    },
    Economy {
        applies: |run| run.precision == Precision::Fp32,
        setting: "precision=fp16",
        change: "FP16",
        is_last_resort: false,
    },
    Economy {
        applies: |run| is_16_bit(run) && run.optimizer.weights == WeightFormat::Master,
        setting: "quantization.weights=corrected",
        change: "one byte of correction for a master weight",
        is_last_resort: false,
    },
    Economy {
        applies: |run| is_bf16(run) && run.optimizer.weights == WeightFormat::Corrected,
        setting: "quantization.weights=stochastic",
        change: "weights rounded at random",
        is_last_resort: false,
    },
    Economy {
        applies: |run| is_16_bit(run) && !is_bf16(run) && run.optimizer.fp32_gradients,
        setting: "data_types.grad_accum_dtype=fp16",
        change: "gradients summed in FP16",
        is_last_resort: false,
    },
    Economy {
        applies: |run| is_bf16(run) && run.optimizer.fp32_gradients,
        setting: "data_types.grad_accum_dtype=bf16",
        change: "gradients summed in BF16, which loses small terms",
        is_last_resort: true,
    },
    Economy {
        applies: |run| run.optimizer.state != StateFormat::LogSpan4,
        setting: "quantization.state=4bit",
        change: "4-bit optimizer state, which may raise the loss",
        is_last_resort: true,
    },
];

fn is_16_bit(run: &Run) -> bool {
    run.precision != Precision::Fp32
}

fn is_bf16(run: &Run) -> bool {
    run.precision == Precision::Bf16
}

/// Settings, each with its words.
pub(crate) type Changes = Vec<(String, String)>;

/// Looks for settings that fit.
pub struct Advisor<'a> {
    /// The config that `run` is from.
    pub config: &'a Config,
    /// The run that does not fit.
    pub run: &'a Run,
    /// The rows of its token table.
    pub vocab: usize,
    /// Where it runs.
    pub device: DeviceChoice,
    /// Whether it resumes its optimizer, and so must keep the checkpoint's formats.
    pub keeps_formats: bool,
    /// Whether it is about to begin fine-tuning a trained model.
    pub could_adapt: bool,
}

impl Advisor<'_> {
    /// The ways to stay within `limit` bytes. Another layout of several ranks does no harm, and comes first.
    /// One rank offloads only if nothing else fits. Those that train by another method come last.
    pub fn within(&self, limit: u64) -> Result<Vec<Advice>, Error> {
        let mut choices = self.by_the_same_method(limit)?;
        let others = self.by_other_methods(limit, &choices)?;
        if self.run.parallel.ranks() > 1 || choices.is_empty() {
            choices.splice(..0, self.by_layout(limit)?);
        }
        choices.extend(others);
        Ok(choices)
    }

    /// A way that does more harm is listed only if it is likely to be faster: by a larger micro
    /// batch, or by not recomputing.
    pub(crate) fn by_the_same_method(&self, limit: u64) -> Result<Vec<Advice>, Error> {
        let (mut choices, mut speeds) = (Vec::new(), Vec::new());
        for (formats, run, state, is_last_resort) in self.formats()? {
            if is_last_resort && !choices.is_empty() {
                break;
            }
            let all_recomputed = Run {
                recomputation: Recomputation { layers: run.model.layers, group: 1 },
                ..run.clone()
            };
            for run in [run, all_recomputed] {
                let Some((micro, peak_bytes)) = self.best_batch(&run, &state, limit) else {
                    continue;
                };
                let keeps_all = run.recomputation.layers == 0;
                if speeds.iter().any(|&(size, kept)| size >= micro && kept >= keeps_all) {
                    continue;
                }
                speeds.push((micro, keeps_all));
                choices.push(self.advice(&run, micro, peak_bytes, &formats));
            }
        }
        choices.truncate(MOST_CHOICES);
        Ok(choices)
    }

    /// For `run`, which these `changes` have made, with its recomputation and micro batches of `micro`.
    pub(crate) fn advice(
        &self,
        run: &Run,
        micro: usize,
        peak_bytes: u64,
        changes: &Changes,
    ) -> Advice {
        let changes = [self.batch_changes(micro), self.recompute_changes(run), changes.clone()];
        let (mut settings, mut words): (Vec<_>, Vec<_>) = changes.concat().into_iter().unzip();
        [&mut settings, &mut words].into_iter().for_each(|all| all.retain(|it| !it.is_empty()));
        Advice { changes: words.join("; "), settings, peak_bytes }
    }

    /// The config's own formats, and then ever cheaper ones that it accepts.
    fn formats(&self) -> Result<Vec<(Changes, Run, State, bool)>, Error> {
        let own = State::new(self.run, self.vocab)
            .map_err(|error| Error::input(self.config.origin("optimizer"), error))?;
        let mut ladder = vec![(Changes::new(), self.run.clone(), own, false)];
        for economy in ECONOMIES.iter().filter(|_| !self.keeps_formats) {
            let (changes, run, ..) = ladder.last().expect("it starts with one");
            if !(economy.applies)(run) {
                continue;
            }
            let key = |setting: &str| setting.split('=').next().map(str::to_owned);
            let mut changes = changes.clone();
            changes.retain(|(setting, _)| key(setting) != key(economy.setting));
            changes.push((economy.setting.to_owned(), economy.change.to_owned()));
            let settings: Vec<_> = changes.iter().map(|(setting, _)| setting).collect();
            // Some do not go with the rest of a config, as 4-bit state with AdEMAMix.
            if let Ok(run) = self.config.with_settings(&settings)?.run()
                && let Ok(state) = State::new(&run, self.vocab)
            {
                ladder.push((changes, run, state, economy.is_last_resort));
            }
        }
        Ok(ladder)
    }

    /// The fastest micro batch that fits with room to spare, or else the one that needs least if
    /// that fits, with its peak. A smaller one may need more, by making the step accumulate.
    pub(crate) fn best_batch(&self, run: &Run, state: &State, limit: u64) -> Option<(usize, u64)> {
        let (own, sizes, mut run) = (run.batch, micro_batches(run), run.clone());
        let fitting: Vec<_> = sizes
            .filter(|&micro| micro <= own.micro || self.config.has_auto_micro_batch())
            .map(|micro| {
                run.batch = Batch { micro, accumulation: own.global() / micro, ..own };
                let peak = Plan::with_state(&run, state, self.vocab, self.device).memory.total();
                (micro, peak, step_time(&run, self.device, &[]))
            })
            .filter(|&(_, peak, _)| peak <= limit)
            .collect();
        let roomy = fitting.iter().filter(|&&(_, peak, _)| leaves_room(peak, limit));
        let fastest = roomy.min_by(|a, b| a.2.total_cmp(&b.2));
        let &(micro, peak, _) = fastest.or(fitting.iter().min_by_key(|(_, peak, _)| peak))?;
        Some((micro, peak))
    }

    fn batch_changes(&self, micro: usize) -> Changes {
        let per_rank = self.run.batch.global() / self.run.parallel.batch_ranks as usize;
        if micro == self.run.batch.micro {
            return Changes::new();
        }
        vec![
            (format!("{MICRO}={micro}"), format!("micro batches of {micro}")),
            (format!("{ACCUMULATION}={}", per_rank / micro), String::new()),
        ]
    }

    fn recompute_changes(&self, run: &Run) -> Changes {
        let mut changes = Changes::new();
        let choice = |run: &Run| run.recomputation;
        if choice(run) != choice(self.run) {
            let words = match choice(self.run) {
                Recomputation { layers, .. } if layers == run.model.layers => {
                    "recomputation one block at a time"
                }
                _ => "recomputation, which adds up to a third to the time",
            };
            changes.push(("checkpoint_activations=true".to_owned(), words.to_owned()));
            if self.config.is_set("checkpoint_num_layers") {
                changes.push(("checkpoint_num_layers=1".to_owned(), String::new()));
            }
        }
        changes
    }
}
