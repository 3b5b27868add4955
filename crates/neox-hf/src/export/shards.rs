//! Divides a model's tensors among files.

use std::ops::Range;

use serde_json::{Map, json};

use crate::TensorInfo;
use crate::shards::{SAFETENSORS, SAFETENSORS_INDEX};

/// The name of each file, and its run of the tensors.
pub(super) type Shards = Vec<(String, Range<usize>)>;

/// Files of at most `most_bytes`, but for a tensor that is larger than that.
pub(super) fn divide(tensors: &[TensorInfo], most_bytes: u64) -> Shards {
    let (mut starts, mut bytes) = (vec![0], 0);
    for (index, len) in tensors.iter().map(|tensor| tensor.byte_len() as u64).enumerate() {
        if bytes > 0 && bytes + len > most_bytes {
            starts.push(index);
            bytes = 0;
        }
        bytes += len;
    }
    let name = |number| match starts.len() {
        1 => SAFETENSORS.to_owned(),
        count => format!("model-{number:05}-of-{count:05}.safetensors"),
    };
    let ends = starts[1..].iter().copied().chain([tensors.len()]);
    (1..).map(name).zip(starts.iter().zip(ends).map(|(&start, end)| start..end)).collect()
}

/// The file that says where each tensor is, if there are several.
pub(super) fn index(tensors: &[TensorInfo], shards: &Shards) -> Option<(&'static str, String)> {
    let mut places = Map::new();
    for (file, run) in shards {
        places.extend(tensors[run.clone()].iter().map(|tensor| (tensor.name.clone(), json!(file))));
    }
    let bytes: usize = tensors.iter().map(TensorInfo::byte_len).sum();
    let index = json!({ "metadata": { "total_size": bytes }, "weight_map": places });
    (shards.len() > 1).then(|| (SAFETENSORS_INDEX, format!("{index:#}\n")))
}
