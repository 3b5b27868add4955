//! Trying again after a fault that may pass.

use std::thread;
use std::time::Duration;

use crate::progress::note;
use crate::{Error, Result};

/// The wait before the first retry. Each later one doubles it.
pub(super) const FIRST_PAUSE: Duration = Duration::from_secs(1);
const RETRIES: u32 = 3;

/// What `attempt` gives, unless that is a fault that may pass and retries are left.
pub(super) fn retrying<T>(
    first_pause: Duration,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    for retry in 0..RETRIES {
        match attempt() {
            Err(Error::Download { file, cause, advice: _, may_pass: true }) => {
                let pause = first_pause * (1 << retry);
                note(format_args!("{file}: {cause}; trying again in {pause:?}"));
                thread::sleep(pause);
            }
            outcome => return outcome,
        }
    }
    attempt()
}
