//! What is refused before a run starts.

use neox_config::{Config, Precision};

use crate::setup::Setup;
use crate::{DeviceChoice, Error, check_writable, checkpoint};

/// With one folder for `load` and `save`, finding nothing to load is how every run begins.
pub(super) fn check_load(Setup { config, run, resume, .. }: &Setup) -> Result<(), Error> {
    match &run.start.resume {
        Some(wanted)
            if resume.is_none() && run.checkpoints.save.as_ref() != Some(&wanted.folder) =>
        {
            let problem = format!("{} holds no checkpoint", wanted.folder.display());
            Err(Error::input(config.origin("load"), problem))
        }
        _ => Ok(()),
    }
}

/// Makes the folders that the run writes to. The note is for a run that saves nothing.
pub(super) fn check_folders(
    Setup { config, run, resume, .. }: &Setup,
) -> Result<Option<String>, Error> {
    let folders = [
        ("save", run.checkpoints.save.as_ref()),
        ("log_dir", run.log_dir.as_ref()),
        ("tensorboard_dir", run.tensorboard.as_ref().map(|board| &board.folder)),
    ];
    for (key, folder) in folders {
        if let Some(folder) = folder {
            check_writable(folder).map_err(|error| Error::input(config.origin(key), error))?;
        }
    }
    let Some(save) = &run.checkpoints.save else {
        return Ok(Some("the model will not be saved: give --out or set `save`".to_owned()));
    };
    checkpoint::check_not_foreign(save, resume.as_ref())
        .map_err(|problem| Error::input(config.origin("save"), problem))?;
    Ok(None)
}

/// Names the keys that chose a type which the device lacks, and the flags that choose another.
pub(super) fn lacks_precision(
    config: &Config,
    precision: Precision,
    choice: DeviceChoice,
) -> Error {
    let (name, switch, other) = match precision {
        Precision::Bf16 => ("BF16", "bf16.enabled", "fp16"),
        Precision::Fp16(_) => ("FP16", "fp16.enabled", "fp32"),
        Precision::Fp32 => {
            return Error::input(format!("--device {choice}"), "it cannot compute in FP32");
        }
    };
    let key = if config.is_set("precision") { "precision" } else { switch };
    let mut problem =
        format!("--device {choice} cannot compute in {name}; use --set precision={other}");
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
                let yaml = include_str!("../../configs/bnb_125M.yml");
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
