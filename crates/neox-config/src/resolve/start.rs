//! What `load` means: a run to resume, or a model to fine-tune.

use crate::reader::{Reader, as_whole};
use crate::{Base, Error, Resume, Start, StepChoice};

pub(super) fn read(keys: &mut Reader) -> Result<Start, Error> {
    let from = keys.config.from.clone();
    let finetune = keys.flag("finetune")?;
    let save = keys.path("save")?;
    let replaced = finetune && from.is_some();
    let load = keys.effective_if(!replaced, |keys| keys.path("load"))?.filter(|_| !replaced);
    let step = keys.effective_if(load.is_some(), step)?.filter(|_| load.is_some());
    let resumes_only = load.is_some() && !finetune && from.is_none();
    let no_optimizer = keys.effective_if(resumes_only, |keys| keys.flag("no_load_optim"))?;
    let resume = |folder, step| Resume { folder, step, optimizer: !(resumes_only && no_optimizer) };

    // A fine-tune that has saved carries on from there, so that its command can be run again.
    let from_save = save.map(|save| resume(save, None));
    Ok(match load {
        Some(load) if finetune => {
            let name = load.to_string_lossy().into_owned();
            Start { base: Some(Base { name, revision: None, step }), resume: from_save }
        }
        Some(load) => Start { base: from, resume: Some(resume(load, step)) },
        None => Start { resume: from_save.filter(|_| from.is_some()), base: from },
    })
}

pub(crate) fn step(keys: &mut Reader) -> Result<Option<StepChoice>, Error> {
    keys.parse("iteration", StepChoice::EXPECTED, |value| {
        as_whole(value).map(StepChoice::Number).or_else(|| StepChoice::named(value.as_str()?))
    })
}
