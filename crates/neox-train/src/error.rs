use neox_metrics::{HeldOut, WriteError};

/// Why a run could not start, or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The run's config, data or model cannot be used.
    #[error(transparent)]
    Setup(#[from] neox_store::Error),
    /// A sample could not be read.
    #[error("{0}")]
    Sample(String),
    /// A checkpoint or the metrics could not be written.
    #[error(transparent)]
    Write(#[from] WriteError),
    /// Gradients keep overflowing, and a smaller loss scale cannot help.
    #[error(
        "training diverged at step {step} ({skipped} skipped in a row, loss scale {loss_scale}): {cause}"
    )]
    Diverged {
        /// The last step tried.
        step: u64,
        /// The first layer whose values were not finite, and the samples that made them so.
        cause: String,
        /// Steps skipped in a row.
        skipped: u32,
        /// The last scale tried.
        loss_scale: f64,
    },
    /// The last update broke the model.
    #[error("training diverged: the {split} loss after step {step} is not finite")]
    NonFiniteResult {
        /// The last step.
        step: u64,
        /// The data that showed it.
        split: HeldOut,
    },
    /// The loss is finite, but has stayed above that of an untrained model.
    #[error(
        "training diverged: from step {} to step {step} the loss has averaged {loss:.3e}, where an \
         untrained model has {untrained:.2}; lower `optimizer.params.lr`, or raise `warmup`",
        first_step.min(step)
    )]
    BlewUp {
        /// The last step taken.
        step: u64,
        /// The first with such a loss; one past the last, if only held-out data has shown it.
        first_step: u64,
        /// The mean loss of those steps.
        loss: f64,
        /// That of guessing, or of the first weights if that was higher.
        untrained: f64,
    },
    /// The run came to its end without one update.
    #[error(
        "every step was skipped, as its gradients were not finite, so nothing was trained; start \
         from a loss scale below {loss_scale}, with `fp16.initial_scale_power` or `fp16.loss_scale`"
    )]
    NothingTrained {
        /// The scale that the next step would have had.
        loss_scale: f64,
    },
    /// The model that a DPO run starts from cannot score its pairs.
    #[error(
        "in {precision}, the starting model gives an answer a log-probability that is not finite; \
         check its weights, or train in a type with more range"
    )]
    NonFiniteReference {
        /// The run's.
        precision: &'static str,
    },
    /// The user chose to stop without saving.
    #[error("aborted from the dashboard, without saving")]
    Aborted,
    /// The optimizer or its device failed.
    #[error(transparent)]
    Optimizer(#[from] burn_lowbit::Error),
    /// Another process of the run failed.
    #[error("rank {rank}: {problem}")]
    #[non_exhaustive]
    Rank {
        /// The first that did.
        rank: usize,
        /// Its error.
        problem: String,
        /// Whether the user's files or flags are at fault.
        is_bad_input: bool,
        /// Whether the weights and the optimizer are still worth saving.
        spares_the_model: bool,
    },
    /// Burn's event thread failed.
    #[error("reporting progress failed: {0}")]
    Progress(String),
}

impl Error {
    /// Whether the user's files or flags are at fault, and not the run itself.
    pub fn is_bad_input(&self) -> bool {
        use burn_lowbit::Error::{Setting, UnsupportedType};
        match self {
            Self::Setup(error) => error.is_bad_input(),
            Self::Sample(_) => true,
            Self::Rank { is_bad_input, .. } => *is_bad_input,
            Self::Optimizer(error) => matches!(error, Setting { .. } | UnsupportedType(_)),
            _ => false,
        }
    }

    /// Whether the run's numbers went wrong, so that the same settings would fail again.
    pub fn is_divergence(&self) -> bool {
        matches!(
            self,
            Self::Diverged { .. }
                | Self::NonFiniteResult { .. }
                | Self::BlewUp { .. }
                | Self::NothingTrained { .. }
        )
    }

    pub(crate) fn spares_the_model(&self) -> bool {
        matches!(self, Self::Write(_) | Self::Sample(_) | Self::Rank { spares_the_model: true, .. })
    }
}
