//! What watches a run: precision monitoring, the check for divergence, TensorBoard and the profiler.

use std::path::Path;

use lowbit_spec::{MonitorConfig, Setting};

use crate::reader::Reader;
use crate::{Config, Divergence, Error, Optimizer, Precision, Profile, TensorBoard};

pub(super) fn monitor(
    keys: &mut Reader,
    precision: Precision,
    optimizer: &Optimizer,
    in_int8: bool,
) -> Result<Option<MonitorConfig>, Error> {
    let mut monitor = MonitorConfig::new();
    let interval = keys.whole("quantization.monitor.interval", 0..=u64::MAX)?;
    monitor.interval = interval.unwrap_or(monitor.interval);
    let on = monitor.interval > 0;
    for Setting { name, bounds, .. } in monitor.settings() {
        let applies = match name {
            "interval" | "sample_len" => continue,
            "max_underflow" if optimizer.has_int8_weights() => true,
            "max_underflow" | "max_near_overflow" | "max_skipped" => {
                matches!(precision, Precision::Fp16(_))
            }
            "max_int8_error" => in_int8,
            _ => true,
        };
        let key = format!("quantization.monitor.{name}");
        let bound = keys.effective_if(on && applies, |keys| keys.setting(&key, bounds))?;
        bound.into_iter().for_each(|bound| monitor.set(name, bound));
    }
    Ok(on.then_some(monitor))
}

pub(super) fn divergence(keys: &mut Reader, saves: bool) -> Result<Divergence, Error> {
    const ROLLBACKS: &str = "quantization.divergence.rollbacks";
    let usual = Divergence::default();
    let max_skips =
        keys.whole("quantization.divergence.max_skips", 1..=u32::MAX)?.unwrap_or(usual.max_skips);
    let max_spike_steps =
        keys.count("quantization.divergence.max_spike_steps")?.unwrap_or(usual.max_spike_steps);
    let rollbacks = keys.whole(ROLLBACKS, 0..=u32::MAX)?.unwrap_or(usual.rollbacks);
    if rollbacks > 0 && !saves {
        return Err(keys.error(ROLLBACKS, "it needs checkpoints; give --out or set `save`"));
    }
    let steps_before = keys.effective_if(rollbacks > 0, |keys| {
        keys.whole("quantization.divergence.steps_before", 0..=u64::MAX)
    })?;
    let steps_before = steps_before.unwrap_or(usual.steps_before);
    Ok(Divergence { max_skips, max_spike_steps, rollbacks, steps_before })
}

pub(super) fn tensorboard(keys: &mut Reader) -> Result<Option<TensorBoard>, Error> {
    let folder = keys.path("tensorboard_dir")?;
    keys.effective_if(folder.is_some(), |keys| {
        let gradient_norms = keys.flag("log_grad_norm")?;
        let gradient_zeros = keys.flag("log_grad_pct_zeros")?;
        let parameter_norms = keys.flag("log_param_norm")?;
        Ok(folder.map(|folder| TensorBoard {
            folder,
            gradient_norms,
            gradient_zeros,
            parameter_norms,
        }))
    })
}

/// Releases of wandb after 0.29 have dropped the import of event files.
pub(super) fn wandb_note(config: &Config, tensorboard: Option<&TensorBoard>) -> Option<String> {
    let (first, folder) = match tensorboard {
        Some(board) => ("", board.folder.display().to_string()),
        None => ("set `tensorboard_dir` to a FOLDER, and ", "FOLDER".to_owned()),
    };
    let project = config.get("wandb_project").and_then(|name| name.as_str()).unwrap_or("neox");
    config.is_on("use_wandb").then(|| {
        format!(
            "`use_wandb`: neox8 sends nothing to Weights & Biases; {first}upload the TensorBoard \
             files with `wandb sync --sync-tensorboard -p {project} {folder}`, from wandb 0.29 or earlier"
        )
    })
}

pub(super) fn profile(keys: &mut Reader, folder: Option<&Path>) -> Result<Option<Profile>, Error> {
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
