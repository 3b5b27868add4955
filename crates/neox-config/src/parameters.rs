//! The one list of a model's parameters. The modules are built from it, and decay groups, adapters,
//! the memory plan, imports and exports all read it.

use lowbit_spec::Split;

use crate::{Init, Model, Norm, Positions};

/// One tensor of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    /// Its name in transformers' `GPTNeoXForCausalLM`, less `gpt_neox.`.
    pub path: String,
    /// That of the whole. A matrix is `[outputs, inputs]`.
    pub shape: Vec<usize>,
    /// What it does.
    pub role: Role,
    /// The stage that has it: 0 for the embeddings, then each block, then the head.
    pub stage: usize,
    /// How tensor parallelism cuts it, if it does.
    pub split: Option<Split>,
    /// Its values before training.
    pub fill: Fill,
    /// Whether it belongs to a StableEmbedding, and so keeps 32-bit optimizer state.
    pub is_stable: bool,
}

/// What a [`Parameter`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A table of tokens or positions.
    Embedding,
    /// The weight of a block's linear layer.
    Matrix,
    /// The output projection.
    Head,
    /// What a norm multiplies by.
    Gain,
    /// What a norm or a linear layer adds.
    Bias,
    /// One of the two matrices of a LoRA adapter.
    Adapter,
    /// The FP32 scale of each row of a matrix that is frozen in INT8.
    Scales,
}

/// The values of a [`Parameter`] before training.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fill {
    /// Drawn from this distribution.
    Random(Init),
    /// Uniform within 1/√inputs, as peft draws an adapter.
    FanIn,
    /// All this.
    Constant(f32),
}

impl Parameter {
    /// The path of the layer that it belongs to.
    pub fn layer(&self) -> &str {
        self.path.rsplit_once('.').map_or("", |(layer, _)| layer)
    }

    /// How many elements it has.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The scales that go with it, if it is frozen in INT8.
    pub fn scales(&self) -> Self {
        self.beside("frozen.scales", vec![self.shape[0]], Role::Scales, Fill::Constant(1.0))
    }

    /// The two matrices of an adapter of this `rank` over it.
    pub fn adapter(&self, rank: usize) -> [Self; 2] {
        [
            self.beside("lora.a", vec![rank, self.shape[1]], Role::Adapter, Fill::FanIn),
            self.beside("lora.b", vec![self.shape[0], rank], Role::Adapter, Fill::Constant(0.0)),
        ]
    }

    fn beside(&self, name: &str, shape: Vec<usize>, role: Role, fill: Fill) -> Self {
        Self { path: format!("{}.{name}", self.layer()), shape, role, fill, split: None, ..*self }
    }
}

impl Model {
    /// The embeddings, each block, and the head.
    pub fn stages(&self) -> usize {
        self.layers + 2
    }

    /// Its parameters with `vocab` rows in its token table, in the order of the modules' fields.
    pub fn parameters(&self, vocab: usize) -> impl Iterator<Item = Parameter> {
        (0..self.stages()).flat_map(move |stage| self.stage_parameters(stage, vocab))
    }

    /// How many elements they have. This is quick even for a model that no machine could build.
    pub fn parameter_count(&self, vocab: usize) -> u128 {
        let count = |stage| -> u128 {
            self.stage_parameters(stage, vocab).iter().map(|it| it.elements() as u128).sum()
        };
        count(0) + self.layers as u128 * count(1) + count(self.layers + 1)
    }

    /// The weights of the linear layers of block number `block`.
    pub fn matrices(&self, block: usize) -> impl Iterator<Item = Parameter> + use<> {
        self.stage_parameters(block + 1, 0).into_iter().filter(|it| it.role == Role::Matrix)
    }

    /// The parameters of one stage. A tied head has its weight in the first.
    pub fn stage_parameters(&self, stage: usize, vocab: usize) -> Vec<Parameter> {
        let mut list = List { stage, hidden: self.hidden, is_stable: false, all: Vec::new() };
        let by_rows = Some(Split { axis: 0, segments: vec![vocab] });
        if stage == 0 {
            let init = if self.stable_tokens { Init::XavierUniform } else { self.init };
            list.embedding("embed_in", vocab, init, by_rows, self.stable_tokens);
            if self.positions == Positions::Learned {
                let rows = self.max_positions;
                list.embedding("embed_positions", rows, self.init, None, self.stable_positions);
            }
        } else if stage <= self.layers {
            self.list_block(&mut list, stage - 1);
        } else {
            list.norm("final_layer_norm", self.norm);
            if !self.tied_head {
                let shape = [vocab, self.hidden];
                list.add("embed_out.weight", &shape, Role::Head, Fill::Random(self.init), by_rows);
            }
        }
        list.all
    }

    /// Tensor parallelism cuts the first layer of a branch by its outputs, and the second by its inputs.
    fn list_block(&self, list: &mut List, block: usize) {
        let &Self { hidden, heads, kv_heads, intermediate, init, output_init, .. } = self;
        let path = |name| format!("layers.{block}.{name}");
        let [outputs, inputs] = [0, 1].map(|axis| move |segments| Split { axis, segments });
        let keys = hidden / heads * kv_heads;
        let qkv = if kv_heads < heads { vec![hidden, keys, keys] } else { vec![3 * hidden] };
        let widened = vec![intermediate; 1 + usize::from(self.gated)];

        list.norm(&path("input_layernorm"), self.norm);
        list.linear(&path("attention.query_key_value"), outputs(qkv), init, self.attention_bias);
        if self.qk_norm {
            list.norm(&path("attention.qk_layernorm"), self.norm);
        }
        list.linear(
            &path("attention.dense"),
            inputs(vec![hidden]),
            output_init,
            self.attention_bias,
        );
        if !self.shared_norm {
            list.norm(&path("post_attention_layernorm"), self.norm);
        }
        list.linear(&path("mlp.dense_h_to_4h"), outputs(widened), init, self.mlp_bias);
        list.linear(
            &path("mlp.dense_4h_to_h"),
            inputs(vec![intermediate]),
            output_init,
            self.mlp_bias,
        );
    }
}

/// One stage's parameters so far.
struct List {
    stage: usize,
    hidden: usize,
    is_stable: bool,
    all: Vec<Parameter>,
}

impl List {
    fn add(&mut self, path: &str, shape: &[usize], role: Role, fill: Fill, split: Option<Split>) {
        let (path, shape, stage, is_stable) =
            (path.into(), shape.into(), self.stage, self.is_stable);
        self.all.push(Parameter { path, shape, role, stage, split, fill, is_stable });
    }

    fn embedding(
        &mut self,
        layer: &str,
        rows: usize,
        init: Init,
        split: Option<Split>,
        is_stable: bool,
    ) {
        self.is_stable = is_stable;
        let (path, shape) = (format!("{layer}.weight"), [rows, self.hidden]);
        self.add(&path, &shape, Role::Embedding, Fill::Random(init), split);
        if is_stable {
            self.norm(&format!("{layer}.norm"), Norm::Layer { bias: true });
        }
    }

    fn norm(&mut self, layer: &str, kind: Norm) {
        if kind != Norm::NonParametric {
            let gains = if kind == Norm::Scale { 1 } else { self.hidden };
            self.add(&format!("{layer}.weight"), &[gains], Role::Gain, Fill::Constant(1.0), None);
        }
        if kind == (Norm::Layer { bias: true }) {
            self.bias(layer, self.hidden, None);
        }
    }

    /// A layer between the residual stream and the columns that `split` cuts.
    fn linear(&mut self, layer: &str, split: Split, init: Init, has_bias: bool) {
        let mut shape = [self.hidden; 2];
        shape[split.axis] = split.segments.iter().sum();
        let path = format!("{layer}.weight");
        self.add(&path, &shape, Role::Matrix, Fill::Random(init), Some(split.clone()));
        if has_bias {
            self.bias(layer, shape[0], (split.axis == 0).then_some(split));
        }
    }

    fn bias(&mut self, layer: &str, len: usize, split: Option<Split>) {
        self.add(&format!("{layer}.bias"), &[len], Role::Bias, Fill::Constant(0.0), split);
    }
}
