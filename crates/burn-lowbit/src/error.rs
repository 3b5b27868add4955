use burn::tensor::DType;

/// Why an optimizer could not be built, stepped or restored.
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
    /// The device cannot compute in the chosen precision.
    #[error("this device cannot compute in {0:?}")]
    UnsupportedType(DType),
    /// State is missing, or does not fit the parameter that it is for.
    #[error("optimizer state `{name}` {problem}")]
    State {
        /// The parameter's path, and the part of its state if only that is at fault.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A step was asked for with no gradient at all.
    #[error(
        "no parameter has a gradient: is the module on an autodiff device, and was `backward` called?"
    )]
    NoGradients,
    /// The device failed to run a kernel or to return its result.
    #[error("the device failed: {0}")]
    Device(String),
}

impl Error {
    pub(crate) fn state(name: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::State { name: name.into(), problem: problem.into() }
    }
}

/// Checks one setting. NaN and infinity never pass.
pub(crate) fn require(
    name: &'static str,
    value: f64,
    holds: bool,
    expected: &'static str,
) -> Result<(), Error> {
    if holds && value.is_finite() { Ok(()) } else { Err(Error::Setting { name, value, expected }) }
}
