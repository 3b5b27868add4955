//! How a comparison talks to a worker: a line of JSON each way.
//!
//! The worker's standard input then stays open, and the worker ends when it closes. So no worker
//! outlives a comparison that was killed, to write beside the one that resumes it.

use std::io::{self, Read, Write};
use std::process::{Command, Stdio};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::record::Identity;
use crate::task::Task;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered with a [`Checked`] for each. A worker checks, so that the comparison's own process
    /// holds no memory of the data or of a GPU.
    Check(Vec<Task>),
    /// Answered with why the run diverged, if it did.
    Train(Box<Task>, Checked),
}

/// A variant that is fit to train.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Checked {
    pub identity: Identity,
    /// Its precision, in words.
    pub label: String,
    /// What `auto` came to.
    pub device: String,
    pub steps: u64,
    pub seed: u32,
    /// The place of the first variant that differs from it in nothing but the seed.
    pub group: usize,
    /// What the reader of its gap should know.
    pub caveat: Option<String>,
}

/// Starts a worker, and waits for its answer.
pub(crate) fn ask<T: DeserializeOwned>(mut worker: Command, request: &Request) -> Result<T, Error> {
    let request =
        serde_json::to_string(request).map_err(|error| Error::Input(error.to_string()))?;
    let mut exchange = || {
        let mut child = worker.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut input = child.stdin.take().expect("it is piped");
        // If the worker has died, its status says more than a broken pipe does.
        let _ = writeln!(input, "{request}");
        child.wait_with_output()
    };
    let output =
        exchange().map_err(|cause| Error::Run(format!("cannot start a process: {cause}")))?;
    // A driver may print there too.
    let printed = String::from_utf8_lossy(&output.stdout);
    let answer = printed.lines().rev().find_map(|line| serde_json::from_str(line).ok());
    answer.unwrap_or_else(|| Err(Error::Run(format!("its process ended with {}", output.status))))
}

/// The worker's side of [`ask`].
pub(crate) fn receive() -> Result<Request, Error> {
    let line = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    let request = serde_json::from_str(&line)
        .map_err(|_| Error::Input("this command is for `neox8 compare` to call".to_owned()))?;
    std::thread::spawn(|| {
        let _ = io::stdin().read_to_end(&mut Vec::new());
        std::process::exit(1);
    });
    Ok(request)
}

pub(crate) fn answer(answer: Result<impl Serialize, Error>) -> Result<(), Error> {
    writeln!(io::stdout(), "\n{}", serde_json::json!(answer))
        .map_err(|cause| Error::Run(format!("cannot answer the comparison: {cause}")))
}
