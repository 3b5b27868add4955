//! Results go to standard output; notes and errors to standard error. All are made
//! [`printable`] here, but for generated text.

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::OnceLock;

use lowbit_ranks::Fault;
use neox_data::printable;

/// Why a result could not be written, the first time that one could not.
static LOST_RESULT: OnceLock<io::Error> = OnceLock::new();

pub fn result(text: impl Display) {
    partial_result(format_args!("{}\n", printable(text)));
}

/// A failure is no reason to end a run, and waits for [`check_results`]. A reader that has gone
/// away, such as `head`, is no failure at all.
pub fn partial_result(text: impl Display) {
    let mut stdout = io::stdout().lock();
    if let Err(error) = write!(stdout, "{text}").and_then(|()| stdout.flush())
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        LOST_RESULT.get_or_init(|| error);
    }
}

pub fn check_results() -> Result<(), Failure> {
    let failure = |error| Failure::Run(format!("cannot write to standard output: {error}"));
    LOST_RESULT.get().map(failure).map_or(Ok(()), Err)
}

pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

/// Ends the program as clap does, which would quote an argument as it is.
pub fn refuse_arguments(error: clap::Error) -> ! {
    let is_plain = |argument: OsString| printable(argument.display()) == argument.to_string_lossy();
    if std::env::args_os().all(is_plain) || !error.use_stderr() {
        error.exit();
    }
    note(error.render().to_string().trim_end());
    std::process::exit(BAD_INPUT.into())
}

/// The exit code of [`Failure::BadInput`].
pub const BAD_INPUT: u8 = 2;

/// Why a command ended early.
pub enum Failure {
    /// The user's files or flags are at fault.
    BadInput(String),
    /// The work itself failed.
    Run(String),
}

impl Failure {
    pub fn of(error: impl Display, is_bad_input: bool) -> Self {
        (if is_bad_input { Self::BadInput } else { Self::Run })(error.to_string())
    }

    pub fn fault(&self) -> Fault {
        match self {
            Self::BadInput(message) => Fault { code: BAD_INPUT, message: printable(message) },
            Self::Run(message) => Fault { code: 1, message: printable(message) },
        }
    }

    pub fn report(self) -> ExitCode {
        let Fault { code, message } = self.fault();
        note(format_args!("error: {message}"));
        ExitCode::from(code)
    }
}

impl From<neox_config::Error> for Failure {
    fn from(error: neox_config::Error) -> Self {
        Self::BadInput(error.to_string())
    }
}

macro_rules! failure_from {
    ($($source:ident),+) => {$(
        impl From<$source::Error> for Failure {
            fn from(error: $source::Error) -> Self {
                Self::of(&error, error.is_bad_input())
            }
        }
    )+};
}

failure_from!(neox_compare, neox_data, neox_hf, neox_infer, neox_report, neox_store, neox_train);
