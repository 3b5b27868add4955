//! Event files, read by code that shares nothing with the writer.

use std::collections::BTreeMap;

use crate::{Project, assert_near};

/// TFRecord's masked CRC-32C, bit by bit.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let shift = |crc: u32, _| (crc >> 1) ^ (0x82f6_3b78 * (crc & 1));
    let crc = !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
    crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn varint(bytes: &mut &[u8]) -> u64 {
    let length = bytes.iter().position(|byte| byte & 0x80 == 0).unwrap() + 1;
    let digits = bytes.split_off(..length).unwrap();
    digits.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f))
}

/// The values of one field of a protocol buffer; a varint comes as eight little-endian bytes.
fn field(mut message: &[u8], number: u64) -> Vec<Vec<u8>> {
    let mut values = Vec::new();
    while !message.is_empty() {
        let key = varint(&mut message);
        let length = match key & 7 {
            0 => None,
            1 => Some(8),
            2 => Some(varint(&mut message) as usize),
            _ => Some(4),
        };
        let value = match length {
            Some(length) => message.split_off(..length).unwrap().to_vec(),
            None => varint(&mut message).to_le_bytes().to_vec(),
        };
        values.extend((key >> 3 == number).then_some(value));
    }
    values
}

type Curves = BTreeMap<String, Vec<(u64, f32)>>;

/// What TensorBoard would show: the start of a session drops the steps from its own on.
pub fn curves(project: &Project, run: &str) -> Curves {
    let names = project.path(run).read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    let mut curves = Curves::new();
    for name in names.iter().filter(|name| name.starts_with("events.out.tfevents.")) {
        let mut rest = &project.read(&format!("{run}/{name}"))[..];
        let mut checked = |length| {
            let bytes = rest.split_off(..length)?;
            assert_eq!(rest.split_off(..4).unwrap(), checksum(bytes));
            Some(bytes)
        };
        while let Some(length) = checked(8) {
            let event = checked(u64::from_le_bytes(length.try_into().unwrap()) as usize).unwrap();
            let step = field(event, 2)
                .pop()
                .map_or(0, |step| u64::from_le_bytes(step.try_into().unwrap()));
            if field(event, 7).pop().is_some_and(|log| field(&log, 1)[0][0] == 1) {
                curves.values_mut().for_each(|points| points.retain(|&(at, _)| at < step));
            }
            for scalar in field(event, 5).iter().flat_map(|summary| field(summary, 1)) {
                let [tag, value] = [1, 2].map(|number| field(&scalar, number).remove(0));
                let point = (step, f32::from_le_bytes(value.try_into().unwrap()));
                curves.entry(String::from_utf8(tag).unwrap()).or_default().push(point);
            }
        }
    }
    curves
}

#[test]
fn the_curves_have_upstreams_tags_and_each_step_once_after_going_back() {
    let project = Project::new();
    let train = "train tiny.yml --out run --set train_iters=7 --set checkpoint_factor=5";
    project.run(train);
    project.write("run/latest", "global_step5");
    project.run(train);

    let curves = curves(&project, "run");
    let steps = |tag: &str| curves[tag].iter().map(|&(step, _)| step).collect::<Vec<_>>();
    for (tag, column) in [
        ("train/lm_loss", "loss"),
        ("validation/lm_loss", "valid_loss"),
        ("test/lm_loss", "test_loss"),
    ] {
        let rows = project.metrics("run");
        let point =
            |row: &serde_json::Value| Some((row["step"].as_u64()?, row[column].as_f64()? as f32));
        assert_eq!(curves[tag], rows.iter().filter_map(point).collect::<Vec<_>>());
    }
    assert_eq!(steps("train/learning_rate"), [1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(curves["train/loss_scale"][6], (7, 1024.0));
    assert_eq!(steps("validation/lm_loss_ppl"), [5, 7]);
    assert_eq!(steps("runtime/tokens_per_sec"), [5]);
    assert_eq!(steps("precision/update_error"), [1]);
    assert_eq!(
        curves.keys().filter(|tag| !tag.starts_with("precision/")).count(),
        12,
        "{:?}",
        curves.keys()
    );
}

#[test]
fn figures_for_each_parameter_are_written_on_request() {
    let project = Project::new();
    project.run(
        "train tiny.yml --out run --set train_iters=1 --set eval_iters=0 --set no_weight_tying=true \
         --set log_grad_norm=true --set log_param_norm=true --set log_grad_pct_zeros=true",
    );
    let curves = curves(&project, "run");
    let value = |tag: &str| f64::from(curves[tag][0].1);
    let norms = curves.keys().filter(|tag| tag.starts_with("gradient_norms/"));
    let total = norms.map(|tag| value(tag).powi(2)).sum::<f64>().sqrt();
    assert_near(&[total], &project.column("run", "grad_norm")[..1], 1e-6);
    // 64 ones, and 64 zeros.
    assert_eq!(value("parameter_norms/final_layer_norm.weight"), 8.0);
    assert_eq!(value("parameter_norms/final_layer_norm.bias"), 0.0);
    // A step has 64 tokens, and the table 512 rows.
    assert!((87.5..100.0).contains(&value("pct_grad_zeros/embed_in.weight")));
}
