//! Which steps to trace, and where the trace goes.

use std::path::Path;

use crate::reader::Reader;
use crate::{Error, Profile};

pub(super) fn read(keys: &mut Reader, folder: Option<&Path>) -> Result<Option<Profile>, Error> {
    let on = keys.flag("profile")?;
    let (start, stop) = keys.effective_if(on, |keys| {
        let start = keys.whole("profile_step_start", 0..=u64::MAX)?.unwrap_or(10);
        let stop = keys.whole("profile_step_stop", 0..=u64::MAX)?.unwrap_or(12);
        Ok::<_, Error>((start, stop))
    })?;
    if !on {
        return Ok(None);
    }
    if stop < start {
        let problem = format!("step {stop} comes before `profile_step_start`, which is {start}");
        return Err(keys.error("profile_step_stop", problem));
    }
    let folder = folder.map(Path::to_owned).ok_or_else(|| {
        keys.error("profile", "the trace needs a folder: give --out, or set `tensorboard_dir`")
    })?;
    Ok(Some(Profile { steps: start..=stop, folder }))
}
