//! `precision.jsonl`, reduced as it is read: a long run's is too large to keep.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::series::Point;
use crate::{Error, read_rows};

/// One of the figures that each tensor has.
pub(crate) struct Reading {
    value: fn(&Tensor) -> Option<f64>,
    pub title: &'static str,
    pub axis: &'static str,
    /// The runs that have it.
    pub applies: &'static str,
}

pub(crate) const READINGS: [Reading; 8] = [
    Reading {
        value: |tensor| tensor.update_error,
        title: "Quantisation error of the update",
        axis: "relative error (%)",
        applies: "quantised state",
    },
    Reading {
        value: |tensor| tensor.first_moment_error,
        title: "Quantisation error of the first moment",
        axis: "relative error (%)",
        applies: "quantised state",
    },
    Reading {
        value: |tensor| tensor.second_moment_error,
        title: "Quantisation error of the second moment",
        axis: "relative error (%)",
        applies: "quantised state",
    },
    Reading {
        value: |tensor| tensor.underflow,
        title: "Gradients that underflow",
        axis: "share of a tensor (%)",
        applies: "FP16",
    },
    Reading {
        value: |tensor| tensor.near_overflow,
        title: "Gradients near overflow",
        axis: "share of a tensor (%)",
        applies: "FP16",
    },
    Reading {
        value: |tensor| tensor.lost_updates,
        title: "Updates lost to rounding",
        axis: "share of a tensor (%)",
        applies: "16-bit weights",
    },
    Reading {
        value: |it| {
            [it.int8_output_error, it.int8_input_gradient_error, it.int8_weight_gradient_error]
                .into_iter()
                .flatten()
                .reduce(f64::max)
        },
        title: "Error of a layer's worst INT8 product",
        axis: "relative error (%)",
        applies: "INT8 products",
    },
    Reading {
        value: |tensor| tensor.frozen_weight_error,
        title: "Quantisation error of the frozen weights",
        axis: "relative error (%)",
        applies: "LoRA on INT8 or NF4",
    },
];

#[derive(Deserialize)]
struct Row {
    step: u64,
    #[serde(default)]
    tensors: Vec<Tensor>,
    #[serde(default)]
    warnings: Vec<String>,
}

#[derive(Deserialize)]
struct Tensor {
    name: String,
    update_error: Option<f64>,
    first_moment_error: Option<f64>,
    second_moment_error: Option<f64>,
    underflow: Option<f64>,
    near_overflow: Option<f64>,
    lost_updates: Option<f64>,
    int8_output_error: Option<f64>,
    int8_input_gradient_error: Option<f64>,
    int8_weight_gradient_error: Option<f64>,
    frozen_weight_error: Option<f64>,
}

#[derive(Default)]
pub(crate) struct Precision {
    /// In the order of [`READINGS`].
    pub histories: [History; READINGS.len()],
    pub warnings: Vec<(u64, String)>,
    pub(super) damaged: u64,
}

/// One reading over a whole run.
#[derive(Default)]
pub(crate) struct History {
    /// The worst tensor's, at each monitored step.
    pub worst: Vec<Point>,
    /// Each tensor's sum, and the number of its terms.
    sums: BTreeMap<String, (f64, f64)>,
}

/// Where in the model a tensor is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Layer {
    Embedding,
    Block(u32),
    /// The last norm and the output projection.
    Head,
}

impl Layer {
    fn of(tensor: &str) -> Self {
        match tensor.split('.').find_map(|part| part.parse().ok()) {
            Some(number) => Self::Block(number),
            None if tensor.starts_with("embed_out") || tensor.starts_with("final") => Self::Head,
            None => Self::Embedding,
        }
    }
}

impl Precision {
    pub(super) fn read(folder: &Path) -> Result<Self, Error> {
        let mut precision = Self::default();
        precision.damaged =
            read_rows(&folder.join(neox_metrics::PRECISION), |row| precision.add(row))?;
        Ok(precision)
    }

    fn add(&mut self, Row { step, tensors, warnings }: Row) {
        self.warnings.extend(warnings.into_iter().map(|warning| (step, warning)));
        for (history, reading) in self.histories.iter_mut().zip(&READINGS) {
            let values =
                || tensors.iter().filter_map(|tensor| Some((tensor, (reading.value)(tensor)?)));
            let worst = values().map(|(_, value)| value).reduce(f64::max);
            history.worst.extend(worst.map(|worst| (step, worst)));
            for (tensor, value) in values() {
                let (sum, count) = history.sums.entry(tensor.name.clone()).or_default();
                (*sum, *count) = (*sum + value, *count + 1.0);
            }
        }
    }
}

impl History {
    /// Each layer's tensor with the highest mean, and that mean.
    pub fn by_layer(&self) -> BTreeMap<Layer, (&str, f64)> {
        let mut layers = BTreeMap::new();
        for (name, (sum, count)) in &self.sums {
            let ours = (name.as_str(), sum / count);
            let worst = layers.entry(Layer::of(name)).or_insert(ours);
            if ours.1 > worst.1 {
                *worst = ours;
            }
        }
        layers
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_layer_stands_for_its_worst_tensor_and_layers_sort_as_in_the_model() {
        let mut precision = Precision::default();
        let names =
            ["embed_out.weight", "layers.10.a", "layers.2.a", "layers.2.b", "embed_in.weight"];
        for (step, errors) in [(1, [1.0, 2.0, 9.0, 6.0, 5.0]), (2, [1.0, 2.0, 1.0, 6.0, 7.0])] {
            let tensor = |(name, error)| json!({"name": name, "update_error": error});
            let tensors: Vec<_> = names.into_iter().zip(errors).map(tensor).collect();
            precision.add(Row::deserialize(json!({"step": step, "tensors": tensors})).unwrap());
        }
        let [first, second, ..] = &precision.histories;
        assert_eq!(first.worst, [(1, 9.0), (2, 7.0)]);
        assert_eq!(
            first.by_layer().into_iter().collect::<Vec<_>>(),
            [
                (Layer::Embedding, ("embed_in.weight", 6.0)),
                (Layer::Block(2), ("layers.2.b", 6.0)),
                (Layer::Block(10), ("layers.10.a", 2.0)),
                (Layer::Head, ("embed_out.weight", 1.0)),
            ]
        );
        assert!(second.worst.is_empty() && second.by_layer().is_empty());
    }
}
