//! The `README.md` of an export. People publish it, so it holds no path of their machine.

use std::fmt::Write;
use std::path::Path;

use neox_config::Dpo;
use neox_data::{PromptForm, Style, counted};
use neox_store::{Checkpoint, Description, Pretrained};
use serde_json::json;

use crate::output::Failure;

pub fn model_card(pretrained: &Pretrained, is_adapter: bool) -> Result<String, Failure> {
    let library = if is_adapter { "peft" } else { "transformers" };
    let mut card =
        format!("---\nlibrary_name: {library}\npipeline_tag: text-generation\ntags: [neox8]\n");
    let (base, description) =
        (pretrained.base(), pretrained.checkpoint().map(Checkpoint::description));
    let on_hub = match description {
        Some(run) => base.as_ref().filter(|_| run.base_is_on_hub).map(|base| &*base.name),
        None => pretrained.hub_name(),
    };
    card.extend(on_hub.map(|name| format!("base_model: {}\n", json!(name))));
    let named = |path: &str| {
        let last = || Path::new(path).file_name().unwrap_or_default().to_string_lossy();
        on_hub.map_or_else(|| format!("a model named {}", code(&last())), code)
    };
    let origin = match (description, &base) {
        (Some(_), Some(base)) => {
            let how = if is_adapter { "trained as a LoRA adapter for" } else { "fine-tuned from" };
            let revision = base.revision.as_ref().map(|it| format!(" at revision {}", code(it)));
            format!("{how} {}{}", named(&base.name), revision.unwrap_or_default())
        }
        (Some(_), None) => "trained from random weights".to_owned(),
        (None, _) => format!("converted from {}", named(pretrained.name())),
    };
    card += &format!("---\n\n# Model card\n\nThis model was {origin}, with neox8.\n");
    if let Some(checkpoint) = pretrained.checkpoint() {
        card += "\n| Setting | Value |\n|---|---|\n";
        for (setting, value) in settings(checkpoint)? {
            let _ = writeln!(card, "| {setting} | {value} |");
        }
        card.extend(checkpoint.description().prompt_form.as_ref().map(prompting));
    }
    Ok(card)
}

fn prompting(form: &PromptForm) -> String {
    let mut text = match form.style {
        Some(Style::Chat | Style::Prerendered) => "\nPrompt it through its chat template.\n",
        Some(Style::Joined) => {
            "\nIt completes a bare prompt, so its chat template adds nothing to one.\n"
        }
        None => "",
    }
    .to_owned();
    if let Some(template) = &form.prompt_template {
        let template = code(&template.replace('\n', "\\n"));
        let _ = writeln!(text, "Its prompts were built from their fields as {template}.");
    }
    text
}

fn settings(checkpoint: &Checkpoint) -> Result<Vec<(&'static str, String)>, Failure> {
    let description @ Description {
        batch, schedule, weight_format, state_format, frozen, seed, ..
    } = checkpoint.description();
    let (config, step) = (checkpoint.config()?, checkpoint.position().step);
    let of_all = description.last_step(&config).map_or(String::new(), |last| format!(" of {last}"));
    let rule = code(config["optimizer"]["type"].as_str().unwrap_or("Adam"));
    // A rate that follows the width has no end of digits.
    let lr = format!("{:.3e}", schedule.lr).parse().unwrap_or(schedule.lr);
    let warmup = schedule.warmup_steps as f32;
    let decay = format!("{:?}", schedule.decay).to_lowercase();
    let (samples, tokens) = (counted(batch.global(), "sample"), counted(batch.seq_length, "token"));
    let warmup = format!("{warmup} {}", if warmup == 1.0 { "step" } else { "steps" });
    let mut rows = vec![
        ("Steps", format!("{step}{of_all}")),
        ("A step", format!("{samples} of {tokens}")),
        ("Optimizer", format!("{rule}, with {state_format} state")),
        ("Learning rate", format!("{lr:e}, with {warmup} of warm-up and {decay} decay")),
        ("Weights", code(weight_format)),
        ("Seed", seed.to_string()),
    ];
    for (name, key) in
        [("Weight decay", "weight_decay"), ("Gradient clipping", "gradient_clipping")]
    {
        rows.extend(config[key].as_f64().map(|value| (name, value.to_string())));
    }
    if let Some((frozen, lora)) = frozen.as_ref().and_then(|it| Some((it, it.lora.as_ref()?))) {
        let targets: Vec<_> = lora.targets.0.iter().map(|text| code(text)).collect();
        let (rank, alpha, base) = (lora.rank, lora.alpha, frozen.base.name());
        rows.push((
            "LoRA",
            format!(
                "rank {rank} and alpha {alpha} on {}, over a base in {base}",
                targets.join(", ")
            ),
        ));
    }
    if let Some(Dpo { beta, reference_free }) = description.dpo {
        let reference = if reference_free { ", and no reference" } else { "" };
        rows.push(("Loss", format!("DPO on preference pairs, with beta {beta}{reference}")));
    }
    let loss = checkpoint
        .valid_loss()
        .map_or("not measured at this step".to_owned(), |loss| format!("{loss:.4}"));
    rows.push(("Validation loss", loss));
    Ok(rows)
}

/// `text` as a span of code, which no character of it can end.
fn code(text: &str) -> String {
    format!("`{}`", text.replace(|c: char| c.is_control() || matches!(c, '`' | '|'), "\u{fffd}"))
}
