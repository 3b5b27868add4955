//! `neox8 demo`: the whole training path, on the project's own docs and source.

use std::fs;
use std::path::PathBuf;

use indicatif::HumanBytes;
use neox_config::{Config, Sampling, Sources};
use neox_data::{Preprocess, Tokenizer};
use neox_device::DeviceChoice;
use neox_metrics::Row;
use neox_model::{GptNeox, RandomKey};
use neox_report::Report;
use neox_setup::MemoryLimit;
use neox_train::{Event, Job, Trained, World};

use crate::output::{Failure, note, result};
use crate::report;

const CONFIG: &str = include_str!(concat!(env!("OUT_DIR"), "/demo.yml"));
const TEXT: &str = include_str!(concat!(env!("OUT_DIR"), "/demo.txt"));
const RECORDING: [&str; 2] = ["wall_clock_breakdown=true", "memory_profiling=true"];
const LONE_REPORT: &str = "neox8-demo.html";
const PROMPT: &str = "/// The ";
const SAMPLE_BYTES: u64 = 320;
/// Only ASCII is drawn: a model this young cannot yet spell UTF-8.
const DRAWN_IDS: usize = 127;

pub fn run(out: Option<PathBuf>, device: DeviceChoice) -> Result<(), Failure> {
    crate::devices::check(device)?;
    let in_scratch = |error| Failure::Run(format!("cannot write a temporary file: {error}"));
    let scratch = tempfile::tempdir().map_err(in_scratch)?;
    let text = scratch.path().join("demo.txt");
    fs::write(&text, TEXT).map_err(in_scratch)?;
    let preprocess = Preprocess {
        inputs: vec![text],
        output_prefix: scratch.path().join("demo"),
        append_eod: true,
        ..Preprocess::default()
    };
    let data = vec![preprocess.run(&Tokenizer::bytes())?.prefix];

    // Without --out, only the report outlives the demo.
    let folder = out.clone().unwrap_or(scratch.path().join("demo"));
    let mut set = RECORDING.map(str::to_owned).to_vec();
    if out.is_none() {
        set.extend(["save", "load", "tensorboard_dir"].map(|key| format!("{key}=null")));
    }
    let sources = Sources { data, set, out: Some(folder.clone()), ..Sources::default() };
    let config = Config::load_text("the demo's config", CONFIG, &sources)?;
    let job = Job::prepare(&World::default(), &config, device, MemoryLimit::Device)?;
    note("Training a byte-level GPT-NeoX on neox8's own documentation and source.");
    let (interval, mut losses) = (job.run().steps.log_interval, Vec::new());
    let Trained { trainer, tokenizer } = job.train(move |event| match event {
        Event::Note(text) => note(text),
        Event::Row(Row::Step(record)) => {
            losses.push(record.loss);
            if record.step == 1 || record.step.is_multiple_of(interval) {
                let count = losses.len() as f64;
                result(format_args!(
                    "step {:4}  loss {:.3}",
                    record.step,
                    losses.drain(..).sum::<f64>() / count
                ));
            }
        }
        Event::Row(Row::Evaluation(evaluation)) => {
            result(format_args!("loss on held-out text: {:.3}", evaluation.result().1))
        }
        Event::Breakdown(_) => {}
    })?;

    let footprint = trainer.optimizer.footprint();
    let [actual, at_32_bits] = [footprint.moments, footprint.moments_at_32_bits].map(|n| n as u64);
    result(format_args!(
        "\nAdam's state takes {} in 8 bits against {} in 32 bits, which saves {} ({:.0}%).",
        HumanBytes(actual),
        HumanBytes(at_32_bits),
        HumanBytes(at_32_bits - actual),
        100.0 * (1.0 - actual as f64 / at_32_bits as f64),
    ));

    let tokens = continued(&trainer.model, tokenizer.encode(PROMPT)?)?;
    let sample = tokenizer.decode(&tokens)?.replace(|c: char| c.is_control() && c != '\n', " ");
    result(format_args!("\nA sample, after the prompt {PROMPT:?}:\n\n{sample}"));

    let page = out.as_ref().map_or(LONE_REPORT.into(), |out| Report::page_in(out));
    match report::write(&Report::read(&[folder])?, &page) {
        Ok(()) => note(format_args!("\nThe plots of this run are in {}.", page.display())),
        // The demo may be run from anywhere.
        Err(error) if out.is_none() => note(format_args!("\nFor plots, give --out: {error}")),
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

/// `tokens` and a sample after them, which runs on past the model's last position.
fn continued(model: &GptNeox, mut tokens: Vec<u32>) -> Result<Vec<u32>, neox_infer::Error> {
    let (sampling, key) = (Sampling { temperature: 0.6, ..Sampling::default() }, RandomKey::new(0));
    for position in 0..SAMPLE_BYTES {
        let logits: Vec<f32> = model.next_token_logits(&tokens).try_into_vec_as()?;
        tokens.push(neox_infer::draw(&logits[..DRAWN_IDS], sampling, key.child(position))?);
    }
    Ok(tokens)
}
