//! What is refused before a run starts.

use neox_config::{Config, Offload, Precision};
use neox_device::DeviceChoice;
use neox_metrics::check_writable;
use neox_model::optimizer;
use neox_store::{Error, Locks, Room, count_checkpoints, foreign};

use crate::Setup;
use crate::setup::blame;

/// Why a run with adapters cannot start from random weights.
pub const NOTHING_TO_ADAPT: &str = "LoRA needs a trained model to adapt; name one with --from";

/// With one folder for `load` and `save`, finding nothing to load is how every run begins.
pub(super) fn check_load(Setup { config, run, resume, weights, .. }: &Setup) -> Result<(), Error> {
    match &run.start.resume {
        Some(wanted)
            if resume.is_none() && run.checkpoints.save.as_ref() != Some(&wanted.folder) =>
        {
            let problem = format!("{} holds no checkpoint", wanted.folder.display());
            Err(Error::input(config.origin("load"), problem))
        }
        _ if run.frozen.is_some() && weights.is_none() => {
            Err(Error::input(config.origin("quantization.lora.rank"), NOTHING_TO_ADAPT))
        }
        _ => Ok(()),
    }
}

/// Locks the `save` folder if it exists, so that no other trainer changes the checkpoints that this
/// run chooses from. A run that is refused must not have made the folder.
pub(super) fn lock_early(config: &Config) -> Result<Locks, Error> {
    let mut locks = Locks::default();
    if let Some(save) = config.save_folder()?.filter(|save| save.is_dir()) {
        locks.take(&save).map_err(blame(config, "save"))?;
    }
    Ok(locks)
}

/// Makes and locks the folders that the run writes to, and returns notes on them.
pub(super) fn check_folders(setup: &Setup, locks: &mut Locks) -> Result<Vec<String>, Error> {
    let Setup { config, run, resume, .. } = setup;
    let save = run.checkpoints.save.as_ref();
    let resumes =
        resume.as_ref().zip(save).is_some_and(|(checkpoint, save)| checkpoint.is_in(save));
    if let Some(folder) = &run.log_dir {
        let key = if config.is_set("log_dir") { "log_dir" } else { "save" };
        foreign::check_logs(folder, resumes).map_err(blame(config, key))?;
    }
    if let Some(save) = save.filter(|_| !resumes) {
        foreign::check_latest(save).map_err(blame(config, "save"))?;
    }
    // Runs can share a folder of event files, since each has its own.
    let folders = [
        ("save", save, true),
        ("log_dir", run.log_dir.as_ref(), true),
        ("tensorboard_dir", run.tensorboard.as_ref().map(|board| &board.folder), false),
    ];
    for (key, folder, is_exclusive) in folders {
        let Some(folder) = folder else { continue };
        check_writable(folder).map_err(blame(config, key))?;
        if is_exclusive {
            locks.take(folder).map_err(blame(config, key))?;
        }
    }
    let mut notes = std::mem::take(&mut locks.notes);
    match save {
        Some(save) => {
            foreign::check_checkpoints(save, resume.as_ref()).map_err(blame(config, "save"))?
        }
        None => notes.push("the model will not be saved: give --out or set `save`".to_owned()),
    }
    Ok(notes)
}

/// Refuses a run whose first checkpoint will not fit on its disk, and warns if later ones will not.
pub(super) fn check_room(
    setup @ Setup { config, run, resume, .. }: &Setup,
    vocab: usize,
    notes: &mut Vec<String>,
) -> Result<Option<Room>, Error> {
    let done = resume.as_ref().map_or(0, |checkpoint| checkpoint.position().step);
    let saves = run.checkpoints.count_after(done, run.steps.train);
    let Some(save) = run.checkpoints.save.as_ref().filter(|_| saves > 0) else {
        return Ok(None);
    };
    // A checkpoint holds what one process would.
    let mut alone = run.clone();
    (alone.parallel.replicas, alone.parallel.pipeline, alone.parallel.shards) = (1, 1, 1);
    alone.offload = Offload::default();
    let memory = setup.plan(&alone, vocab, DeviceChoice::Cpu)?.memory;
    let frozen = run.frozen.as_ref().map_or(0, |frozen| {
        let adapters = run.model.parameters(vocab).flat_map(|it| frozen.trained(&it));
        let elements: usize = adapters.map(|it| it.elements()).sum();
        memory.weights.saturating_sub((elements * optimizer::precision(run).dtype().size()) as u64)
    });
    let room = Room::new(save, memory.weights + memory.master + memory.optimizer, frozen);
    if let Some(shortage) = room.shortage(1) {
        return Err(Error::input(config.origin("save"), shortage));
    }
    // A new checkpoint is whole before an old one goes.
    let (held, settings) = (count_checkpoints(save), &run.checkpoints);
    let most = settings.keep_last.map(|keep| (keep + settings.kept_steps.len()) as u64 + 1);
    let scheduled = most.map_or(saves, |most| saves.min(most.saturating_sub(held)));
    let has_best = run.steps.eval_batches > 0 && run.steps.eval_interval < run.steps.train;
    let more = scheduled + u64::from(settings.rolling_interval.is_some()) + u64::from(has_best);
    notes.extend(room.shortage(more).map(|shortage| {
        format!("warning: {shortage}; make room, or lower `keep_last_n_checkpoints`")
    }));
    Ok(Some(room))
}

/// Adds to a `refusal` for memory that a migrated run's samples have grown, and how to keep them.
pub(super) fn explain_growth(Setup { run, resume, migrated, .. }: &Setup, refusal: Error) -> Error {
    let before = migrated.and(resume.as_ref()).map(|it| it.description().batch.seq_length);
    match (refusal, before.filter(|&before| before < run.batch.seq_length)) {
        (Error::Config(neox_config::Error::Input { place, problem }), Some(before)) => {
            let problem = format!(
                "{problem}\nIts samples have grown from {before} tokens to {}, so that examples are \
                 whole. To go on cutting them, add --set allow_chopped=true.",
                run.batch.seq_length
            );
            Error::input(place, problem)
        }
        (refusal, _) => refusal,
    }
}

/// Names the keys that chose a type which the device lacks, and the flags that choose another.
pub(super) fn lacks_precision(
    config: &Config,
    precision: Precision,
    choice: DeviceChoice,
) -> Error {
    let (switch, other) = match precision {
        Precision::Bf16
            if config.is_set("fp16.type")
                && !config.is_set("precision")
                && !config.is_on("bf16.enabled") =>
        {
            let problem =
                format!("--device {choice} cannot compute in BF16; use --set fp16.type=fp16");
            return Error::input(config.origin("fp16.type"), problem);
        }
        Precision::Bf16 => ("bf16.enabled", "fp16"),
        Precision::Fp16(_) => ("fp16.enabled", "fp32"),
        Precision::Fp32 => {
            return Error::input(format!("--device {choice}"), "it cannot compute in FP32");
        }
    };
    let key = if config.is_set("precision") { "precision" } else { switch };
    let mut problem = format!(
        "--device {choice} cannot compute in {}; use --set precision={other}",
        precision.name()
    );
    if config.is_set(switch) {
        problem += &format!(" --set {switch}=false");
    }
    Error::input(config.origin(key), problem)
}

#[cfg(test)]
mod tests {
    use neox_config::Sources;

    use super::*;

    #[test]
    fn a_gpu_without_bf16_names_the_key_and_flags_that_work() {
        for (key, value) in [("precision", "bfloat16"), ("bf16.enabled", "true")] {
            let load = |flags: &[&str]| {
                let mut set = vec!["fp16=null".to_owned(), format!("{key}={value}")];
                set.extend(flags.iter().map(|&flag| flag.to_owned()));
                let (data, tokenizer) = (vec!["unused".into()], Some("bytes".to_owned()));
                let sources = Sources { set, data, tokenizer, ..Sources::default() };
                let yaml = include_str!("../configs/bnb_125M.yml");
                Config::load_text("bnb_125M.yml", yaml, &sources).unwrap()
            };
            let config = load(&[]);
            let error = lacks_precision(&config, Precision::Bf16, DeviceChoice::Cuda(0));
            let message = error.to_string();
            let start = format!("{}: --device cuda:0 cannot compute in BF16", config.origin(key));
            assert!(error.is_bad_input() && message.starts_with(&start), "{message}");
            let advised = load(&message.split(" --set ").skip(1).collect::<Vec<_>>());
            assert!(matches!(advised.run().unwrap().precision, Precision::Fp16(_)), "{message}");
        }
    }
}
