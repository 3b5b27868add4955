//! `neox8 devices`, and the check of `--device` that other commands begin with.

use indicatif::HumanBytes;
use neox_device::{DeviceChoice, DeviceFacts, Survey};
use serde_json::json;

use crate::output::{Failure, note, result};

/// Refuses a device that is not here, and says what one that is here lacks.
pub fn check(device: DeviceChoice) -> Result<(), Failure> {
    device.warnings()?.iter().for_each(note);
    Ok(())
}

pub fn run(as_json: bool) -> Result<(), Failure> {
    let survey = Survey::take()?;
    result(if as_json { to_json(&survey) } else { to_text(&survey) });
    Ok(())
}

fn to_json(Survey { auto, devices, unavailable, libraries, .. }: &Survey) -> String {
    let unavailable = unavailable.iter().map(|(device, why)| json!({"device": device, "why": why}));
    let libraries = libraries.iter().map(|(name, found)| {
        json!({"name": name, "found": found.as_ref().ok(), "missing": found.as_ref().err()})
    });
    let (unavailable, libraries): (Vec<_>, Vec<_>) = (unavailable.collect(), libraries.collect());
    json!({"auto": auto, "devices": devices, "unavailable": unavailable, "libraries": libraries})
        .to_string()
}

fn to_text(survey: &Survey) -> String {
    let mut sections: Vec<_> = survey.devices.iter().map(describe).collect();
    if !survey.libraries.is_empty() {
        let rows = survey.libraries.iter().map(|(name, found)| {
            (*name, found.clone().unwrap_or_else(|advice| format!("missing: {advice}")))
        });
        sections.push(section("NVIDIA's libraries", rows));
    }
    if !survey.unavailable.is_empty() {
        let rows = survey.unavailable.iter().map(|(device, why)| (device.as_str(), why.clone()));
        sections.push(section("Not available", rows));
    }
    sections.push(format!("--device auto is {}.", survey.auto));
    sections.join("\n\n")
}

fn describe(facts: &DeviceFacts) -> String {
    let memory = facts.memory_bytes.map(|bytes| format!("{} for a run", HumanBytes(bytes)));
    let attention = match facts.slow_attention {
        Some(why) => format!("tiled: {why}"),
        None if facts.device == "cpu" => "fused".to_owned(),
        None => "fused in 16 bits, for head sizes that are multiples of 16 up to 256; else tiled"
            .to_owned(),
    };
    let rows = [
        ("memory", memory.unwrap_or_else(|| "the driver does not say".to_owned())),
        ("precisions", facts.precisions.join(", ")),
        ("products", format!("by {}", facts.products)),
        ("attention", attention),
        ("INT8", facts.slow_int8.map_or("fast".to_owned(), |why| format!("slow: {why}"))),
    ];
    section(&format!("{}: {}", facts.device, facts.model), rows.into_iter())
}

fn section<'a>(title: &str, rows: impl Iterator<Item = (&'a str, String)>) -> String {
    rows.fold(title.to_owned(), |text, (name, value)| format!("{text}\n  {name:<11} {value}"))
}
