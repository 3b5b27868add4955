//! The one list of a model's parameters. The modules are built from it, and decay groups, adapters,
//! the memory plan, imports and exports all read it.

use std::ops::Range;

use lowbit_spec::Split;

use crate::{Init, Model, Norm, Part, Positions};

/// One tensor of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    /// Its name in a checkpoint, after transformers' `GPTNeoXForCausalLM`.
    pub path: String,
    /// That of the whole. A matrix is `[outputs, inputs]`.
    pub shape: Vec<usize>,
    /// What it does.
    pub role: Role,
    /// The stage that has it: 0 for the embeddings, then each block, then the head.
    pub stage: usize,
    /// How tensor parallelism cuts it, if it does and the ranks [divide](Self::split_among) that.
    pub split: Option<Split>,
    /// Its values before training.
    pub fill: Fill,
    /// Whether it belongs to a StableEmbedding, and so keeps 32-bit optimizer state.
    pub is_stable: bool,
    /// For a linear layer's weight or bias, the layers that the model's [family](Model::family) has
    /// in its place.
    pub projections: Vec<Projection>,
    /// For a matrix that is several in one, how many rows each has in turn. Heads may repeat the turns.
    pub fused_rows: Option<[usize; 3]>,
}

/// A linear layer as a published family has it: some of the outputs of one of ours.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Projection {
    /// Its path there, such as `model.layers.0.self_attn.q_proj`.
    pub layer: String,
    /// Our rows, in its order.
    pub rows: Vec<Range<usize>>,
    /// How many of those each of its [parts](Part) has.
    pub segments: Vec<usize>,
}

impl Projection {
    /// How many rows it has.
    pub fn outputs(&self) -> usize {
        self.segments.iter().sum()
    }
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
    /// FP32 factors of a matrix that is stored as codes.
    Scales,
    /// Such factors, where they are bytes themselves.
    ScaleCodes,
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

    /// How so many `shards` cut it. Each has all of a token table whose rows they do not divide.
    pub fn split_among(&self, shards: usize) -> Option<&Split> {
        self.split.as_ref().filter(|split| split.divides(shards))
    }

    /// Its split, if that is along `axis`.
    pub(crate) fn split_along(&self, axis: usize) -> Option<Split> {
        self.split.clone().filter(|split| split.axis == axis)
    }

    /// The scales that go with it, if it is frozen in INT8.
    pub fn scales(&self) -> Self {
        let scales =
            self.beside("frozen.scales", vec![self.shape[0]], Role::Scales, Fill::Constant(1.0));
        Self { split: self.split_along(0), ..scales }
    }

    /// Those if it is frozen in NF4: a code for the scale of each 64 elements, the largest of each 256
    /// scales, and the offset of all.
    pub fn nf4_scales(&self) -> [Self; 3] {
        let blocks = self.elements().div_ceil(64);
        [
            ("frozen.scale_codes", blocks, Role::ScaleCodes),
            ("frozen.scale_peaks", blocks.div_ceil(256), Role::Scales),
            ("frozen.scale_offset", 1, Role::Scales),
        ]
        .map(|(name, len, role)| self.beside(name, vec![len], role, Fill::Constant(0.0)))
    }

    /// A parameter called `name` in the same layer.
    pub(crate) fn beside(&self, name: &str, shape: Vec<usize>, role: Role, fill: Fill) -> Self {
        let (path, projections) = (format!("{}.{name}", self.layer()), Vec::new());
        Self { path, shape, role, fill, split: None, projections, fused_rows: None, ..*self }
    }
}

impl Model {
    /// The embeddings, each block, and the head.
    pub fn stages(&self) -> usize {
        self.layers + 2
    }

    /// Whether tensor parallelism cuts its attention. With one head of keys it cuts only the MLP, unless the
    /// two are summed together.
    pub fn splits_attention(&self) -> bool {
        self.kv_heads > 1 || self.parallel_residual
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
        let mut list = List { model: self, stage, is_stable: false, all: Vec::new() };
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
            list.norm("final_layer_norm", self.norm, self.hidden);
            if !self.tied_head {
                let shape = [vocab, self.hidden];
                list.add("embed_out.weight", &shape, Role::Head, Fill::Random(self.init), by_rows);
            }
        }
        list.all
    }

    /// Tensor parallelism cuts the first layer of a branch by its outputs, and the second by its inputs.
    fn list_block(&self, list: &mut List, block: usize) {
        let &Self { hidden, heads, kv_heads, intermediate, init, output_init, norm, .. } = self;
        let path = |name| format!("layers.{block}.{name}");
        let [outputs, inputs] = [0, 1].map(|axis| move |segments| Split { axis, segments });
        let (queries, keys) = (self.attention_width(), self.head_size() * kv_heads);
        let qkv = if kv_heads < heads { vec![queries, keys, keys] } else { vec![3 * queries] };
        let widened = vec![intermediate; 1 + usize::from(self.gated)];
        let output_bias = self.attention_bias && !self.only_qkv_bias;

        list.norm(&path("input_layernorm"), norm, hidden);
        let attention = list.all.len();
        let parts = &[Part::Queries, Part::Keys, Part::Values];
        list.linear(
            &path("attention.query_key_value"),
            parts,
            outputs(qkv),
            init,
            self.attention_bias,
        );
        if self.qk_norm {
            let first = list.all.len();
            list.norm(&path("attention.qk_layernorm"), norm, hidden);
            let by_column = list.all[first..].iter_mut().filter(|_| norm != Norm::Scale);
            by_column.for_each(|it| it.split = Some(outputs(vec![hidden])));
        }
        if self.head_norms {
            list.norm(&path("attention.q_norm"), norm, self.head_size());
            list.norm(&path("attention.k_norm"), norm, self.head_size());
        }
        let parts = &[Part::AttentionOutput];
        list.linear(
            &path("attention.dense"),
            parts,
            inputs(vec![queries]),
            output_init,
            output_bias,
        );
        if !self.splits_attention() {
            list.all[attention..].iter_mut().for_each(|it| it.split = None);
        }
        if self.post_norms {
            list.norm(&path("attention_output_norm"), norm, hidden);
        }
        if !self.shared_norm {
            list.norm(&path("post_attention_layernorm"), norm, hidden);
        }
        let parts = &[Part::Up, Part::Gate];
        list.linear(&path("mlp.dense_h_to_4h"), parts, outputs(widened), init, self.mlp_bias);
        let narrowed = inputs(vec![intermediate]);
        list.linear(
            &path("mlp.dense_4h_to_h"),
            &[Part::Down],
            narrowed,
            output_init,
            self.mlp_bias,
        );
        if self.post_norms {
            list.norm(&path("mlp_output_norm"), norm, hidden);
        }
    }

    /// Where `part` lies among the outputs of its linear layer. Each head has its query, key and value
    /// in turn, unless heads share keys: then all queries come first, then all keys, then all values.
    pub fn rows_of(&self, part: Part) -> Vec<Range<usize>> {
        let (size, queries) = (self.head_size(), self.attention_width());
        let (keys, inner) = (self.kv_heads * size, self.intermediate);
        let by_head = |place| (0..self.heads).map(move |head| (3 * head + place) * size);
        let (firsts, length) = match part {
            Part::Queries if keys == queries => (by_head(0).collect(), size),
            Part::Keys if keys == queries => (by_head(1).collect(), size),
            Part::Values if keys == queries => (by_head(2).collect(), size),
            Part::Queries => (vec![0], queries),
            Part::Keys => (vec![queries], keys),
            Part::Values => (vec![queries + keys], keys),
            Part::Up => (vec![0], inner),
            Part::Gate => (vec![inner], inner),
            Part::AttentionOutput | Part::Down => (vec![0], self.hidden),
        };
        firsts.into_iter().map(|first| first..first + length).collect()
    }

    /// The lengths of those runs of rows, for the layer that begins with `first`, if it has several parts.
    fn fused_rows(&self, first: Part) -> Option<[usize; 3]> {
        let (size, keys) = (self.head_size(), self.kv_heads * self.head_size());
        match first {
            Part::Queries if self.kv_heads == self.heads => Some([size; 3]),
            Part::Queries => Some([self.attention_width(), keys, keys]),
            Part::Up if self.gated => Some([self.intermediate, self.intermediate, 0]),
            _ => None,
        }
    }

    /// The family's layers in block number `block` that have any of these `parts`.
    fn projections(&self, block: usize, parts: &[Part]) -> Vec<Projection> {
        let Some(family) = &self.family else { return Vec::new() };
        let linears =
            family.linears.iter().filter(|(_, own)| own.iter().any(|it| parts.contains(it)));
        let projection = |(name, parts): &(String, Vec<Part>)| Projection {
            layer: format!("{}.{block}.{name}", family.blocks),
            rows: parts.iter().flat_map(|&part| self.rows_of(part)).collect(),
            segments: parts
                .iter()
                .map(|&it| self.rows_of(it).iter().map(Range::len).sum())
                .collect(),
        };
        linears.map(projection).collect()
    }
}

/// One stage's parameters so far.
struct List<'a> {
    model: &'a Model,
    stage: usize,
    is_stable: bool,
    all: Vec<Parameter>,
}

impl List<'_> {
    fn add(&mut self, path: &str, shape: &[usize], role: Role, fill: Fill, split: Option<Split>) {
        let (path, shape, stage, is_stable) =
            (path.into(), shape.into(), self.stage, self.is_stable);
        let (projections, fused_rows) = (Vec::new(), None);
        self.all.push(Parameter {
            path,
            shape,
            role,
            stage,
            split,
            fill,
            is_stable,
            projections,
            fused_rows,
        });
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
        let (path, shape) = (format!("{layer}.weight"), [rows, self.model.hidden]);
        self.add(&path, &shape, Role::Embedding, Fill::Random(init), split);
        if is_stable {
            self.norm(&format!("{layer}.norm"), Norm::Layer { bias: true }, shape[1]);
        }
    }

    fn norm(&mut self, layer: &str, kind: Norm, width: usize) {
        if kind != Norm::NonParametric {
            let gains = if kind == Norm::Scale { 1 } else { width };
            let fill = Fill::Constant(if self.model.gains_from_one { 0.0 } else { 1.0 });
            self.add(&format!("{layer}.weight"), &[gains], Role::Gain, fill, None);
        }
        if kind == (Norm::Layer { bias: true }) {
            self.bias(layer, width, None);
        }
    }

    /// A layer between the residual stream and the columns that `split` cuts.
    fn linear(&mut self, layer: &str, parts: &[Part], split: Split, init: Init, has_bias: bool) {
        let (mut shape, first) = ([self.model.hidden; 2], self.all.len());
        shape[split.axis] = split.segments.iter().sum();
        let path = format!("{layer}.weight");
        self.add(&path, &shape, Role::Matrix, Fill::Random(init), Some(split.clone()));
        self.all[first].fused_rows = self.model.fused_rows(parts[0]);
        if has_bias {
            self.bias(layer, shape[0], (split.axis == 0).then_some(split));
        }
        for parameter in &mut self.all[first..] {
            parameter.projections = self.model.projections(self.stage - 1, parts);
        }
    }

    fn bias(&mut self, layer: &str, len: usize, split: Option<Split>) {
        self.add(&format!("{layer}.bias"), &[len], Role::Bias, Fill::Constant(0.0), split);
    }
}
