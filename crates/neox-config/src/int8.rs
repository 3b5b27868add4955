//! Which layers compute in INT8, which have frozen weights and in what form, and which get adapters.

use lowbit_spec::Split;
use serde::{Deserialize, Serialize};

use crate::{Fill, Model, Parameter, Projection, Role};

/// A choice of the blocks' linear layers, by texts that their weights' paths contain: our paths, or
/// those of the model's family.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layers(pub Vec<String>);

impl Layers {
    /// All those of `model`, by their paths within a block.
    pub(crate) fn all(model: &Model) -> Self {
        Self(match &model.family {
            Some(family) => family.linears.iter().map(|(name, _)| name.clone()).collect(),
            None => model.matrices(0).map(|it| it.layer().replacen("layers.0.", "", 1)).collect(),
        })
    }

    /// Whether `parameter` is the weight of one of them, or holds that weight among others.
    pub fn has(&self, parameter: &Parameter) -> bool {
        let mut layers =
            parameter.projections.iter().map(|it| &*it.layer).chain([parameter.layer()]);
        parameter.role == Role::Matrix && layers.any(|layer| self.names(layer))
    }

    fn names(&self, layer: &str) -> bool {
        let path = format!("{layer}.weight");
        self.0.iter().any(|text| path.contains(text))
    }

    /// Refuses a text that matches nothing in `model`.
    pub fn check(&self, model: &Model) -> Result<(), String> {
        let matches = |text: &&String| {
            // Only a block whose number the text holds can match where the first does not.
            let numbers =
                text.split(|c: char| !c.is_ascii_digit()).filter_map(|it| it.parse().ok());
            let blocks = numbers.chain([0usize]).filter(|&block| block < model.layers);
            let alone = Self(vec![(*text).clone()]);
            blocks.flat_map(|block| model.matrices(block)).any(|it| alone.has(&it))
        };
        self.0.iter().find(|text| !matches(text)).map_or(Ok(()), |text| {
            let Self(all) = Self::all(model);
            let blocks = model.family.as_ref().map_or("layers", |family| &family.blocks);
            Err(format!(
                "no linear layer's path contains {text:?}; each block has {}, as in `{blocks}.0.{}.weight`",
                all.join(", "),
                all[0],
            ))
        })
    }
}

/// Training with INT8 products in the blocks' linear layers and the head.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Int8Matmul {
    /// Whether the forward product is INT8.
    pub output: bool,
    /// Whether that of the input's gradient is.
    pub input_gradient: bool,
    /// Whether that of the weight's gradient is.
    pub weight_gradient: bool,
    /// Whether the head's three products are.
    pub head: bool,
    /// Layers that keep the run's precision in all three.
    pub skip: Layers,
}

/// A model whose own weights are not trained.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Frozen {
    /// How the weights of its blocks' linear layers are stored.
    #[serde(default, skip_serializing_if = "Storage::is_int8")]
    pub base: Storage,
    /// Layers whose weights stay floats.
    pub skip: Layers,
    /// The magnitude from which an activation is multiplied as a float.
    pub outlier_threshold: Option<f64>,
    /// What is trained in their place.
    pub lora: Option<Lora>,
}

/// A form of frozen weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Storage {
    /// Codes, with a scale for each row.
    #[default]
    Int8,
    /// QLoRA's 4-bit codes. The token table and the head are then in INT8.
    Nf4,
    /// The run's precision.
    Float,
}

impl Storage {
    /// What benches/qlora.py has measured of [`Nf4`](Self::Nf4), for whoever is about to choose it.
    pub const NF4_COST: &str =
        "NF4 raised the held-out loss of pythia-70m and SmolLM2-135M by 6 to 7% before fine-tuning";

    /// Whether it is [`Int8`](Self::Int8).
    pub fn is_int8(&self) -> bool {
        *self == Self::Int8
    }

    /// What a message calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Int8 => "INT8",
            Self::Nf4 => "NF4",
            Self::Float => "floats",
        }
    }
}

impl Default for Frozen {
    /// LLM.int8(), and no adapters.
    fn default() -> Self {
        Self {
            base: Storage::Int8,
            skip: Layers::default(),
            outlier_threshold: Some(6.0),
            lora: None,
        }
    }
}

/// Low-rank adapters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lora {
    /// The width between an adapter's two matrices.
    pub rank: usize,
    /// An adapter's output is multiplied by `alpha / rank`.
    pub alpha: f64,
    /// The layers that get one.
    pub targets: Layers,
}

impl Lora {
    /// Far above any useful rank.
    pub const MOST_RANK: usize = 1 << 12;
}

/// The two matrices that are trained in place of a weight, or of some of its rows.
#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    /// `[rank, inputs]`.
    pub a: Parameter,
    /// `[outputs, rank]`.
    pub b: Parameter,
    /// Which rows those outputs are, unless they are all of the weight's, in order.
    pub part: Option<Projection>,
}

impl Frozen {
    /// How `parameter` is stored.
    pub fn storage_of(&self, parameter: &Parameter) -> Storage {
        let is_by_token = parameter.role == Role::Head || parameter.path == "embed_in.weight";
        match parameter.role {
            Role::Matrix if !self.skip.has(parameter) => self.base,
            _ if is_by_token && self.base == Storage::Nf4 => Storage::Int8,
            _ => Storage::Float,
        }
    }

    /// The adapters over `parameter`. Each layer of the model's family has its own, as in peft.
    pub fn adapters(&self, parameter: &Parameter) -> Vec<Adapter> {
        let Some(Lora { rank, targets, .. }) =
            self.lora.as_ref().filter(|it| it.targets.has(parameter))
        else {
            return Vec::new();
        };
        let adapter = |name: &str, part: Option<&Projection>| {
            let outputs = part.map_or(parameter.shape[0], Projection::outputs);
            let matrix = |letter, shape, fill, split| Parameter {
                split,
                ..parameter.beside(&format!("{name}.{letter}"), shape, Role::Adapter, fill)
            };
            let by_outputs = parameter.split_along(0).map(|whole| match part {
                Some(part) => Split { axis: 0, segments: part.segments.clone() },
                None => whole,
            });
            Adapter {
                a: matrix(
                    'a',
                    vec![*rank, parameter.shape[1]],
                    Fill::FanIn,
                    parameter.split_along(1),
                ),
                b: matrix('b', vec![outputs, *rank], Fill::Constant(0.0), by_outputs),
                part: part.cloned(),
            }
        };
        let parts = &parameter.projections;
        if parts.len() < 2 && parts.iter().all(|it| it.rows.is_sorted_by_key(|rows| rows.start)) {
            return vec![adapter("lora", None)];
        }
        let chosen =
            parts.iter().filter(|it| targets.names(parameter.layer()) || targets.names(&it.layer));
        let numbered = |(number, part)| adapter(&format!("split_lora.parts.{number}"), Some(part));
        chosen.enumerate().map(numbered).collect()
    }

    /// The matrices of those adapters.
    pub fn trained(&self, parameter: &Parameter) -> impl Iterator<Item = Parameter> + use<> {
        self.adapters(parameter).into_iter().flat_map(|Adapter { a, b, .. }| [a, b])
    }
}
