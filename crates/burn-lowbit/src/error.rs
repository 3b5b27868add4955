use std::fmt;
use std::path::PathBuf;

use burn::tensor::DType;
use lowbit_spec::InvalidSetting;

/// Why an optimizer could not be built, stepped, saved or restored.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is out of range.
    #[error("`{name}` is {value}, and must be {expected}")]
    Setting {
        /// The setting.
        name: &'static str,
        /// What it was given.
        value: f64,
        /// What it takes.
        expected: &'static str,
    },
    /// The group at this index of [`groups`](crate::LowbitConfig::groups) would have no effect.
    #[error("group {index} matches no parameter; their paths look like `{example}`")]
    EmptyGroup {
        /// Counted from 0.
        index: usize,
        /// The path of one of the module's parameters.
        example: String,
    },
    /// burn-lowbit was built without kernels for this device.
    #[error(
        "burn-lowbit has no kernels for {0}: it runs on Flex, and on CubeCL with its feature `cuda`, `rocm`, `metal`, `vulkan` or `cube-cpu`"
    )]
    UnsupportedDevice(String),
    /// The device cannot compute in the chosen precision.
    #[error("this device cannot compute in {0:?}")]
    UnsupportedType(DType),
    /// A parameter cannot be trained as it is.
    #[error("parameter `{path}` {problem}")]
    Parameter {
        /// Its path in the module.
        path: String,
        /// What is wrong with it.
        problem: String,
    },
    /// Saved state is missing, or does not fit the optimizer that it was loaded into.
    #[error("optimizer state `{name}` {problem}")]
    State {
        /// A parameter's path, one of its tensors, or `header`.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// There is nothing to train, or a step was asked for with no gradient at all.
    #[error(
        "no parameter has a gradient: is the module on an autodiff device, and was `backward` called?"
    )]
    NoGradients,
    /// Calls or settings came in a combination that cannot work.
    #[error("{0}")]
    Misuse(String),
    /// More steps in a row were skipped than [`max_skips`](crate::LowbitConfig::max_skips) allows.
    #[error("the gradient of `{parameter}` is not finite, and {skips} steps in a row were skipped")]
    Diverged {
        /// The path of the first such parameter, in the last step.
        parameter: String,
        /// How many steps were skipped.
        skips: u32,
    },
    /// A file could not be written or read.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What went wrong.
        problem: String,
    },
    /// Burn's `Learner` stopped for an error of its own, as in a data set or a checkpointer.
    #[error("training stopped: {0}")]
    Learner(String),
    /// The device failed to run a kernel or to return its result.
    #[error("the device failed: {0}")]
    Device(String),
}

impl Error {
    /// The device failed with this `error`.
    pub fn device(error: impl ToString) -> Self {
        Self::Device(error.to_string())
    }

    pub(crate) fn state(name: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::State { name: name.into(), problem: problem.into() }
    }

    pub(crate) fn parameter(path: &str, problem: impl Into<String>) -> Self {
        Self::Parameter { path: path.to_owned(), problem: problem.into() }
    }
}

/// An [`Error`] from a call that had taken the module, which it hands back. `?` drops the module.
pub struct Failed<M> {
    /// What went wrong.
    pub error: Error,
    /// The module, as its last good step left it.
    pub module: Box<M>,
}

impl<M> Failed<M> {
    pub(crate) fn new(error: Error, module: M) -> Self {
        Self { error, module: Box::new(module) }
    }
}

impl<M> From<Failed<M>> for Error {
    fn from(failed: Failed<M>) -> Self {
        failed.error
    }
}

/// Leaves out the module, which would bury the error.
impl<M> fmt::Debug for Failed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failed").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<M> fmt::Display for Failed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<M> std::error::Error for Failed<M> {}

impl From<InvalidSetting> for Error {
    fn from(InvalidSetting { name, value, expected }: InvalidSetting) -> Self {
        Self::Setting { name, value, expected }
    }
}
