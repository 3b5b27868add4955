//! Builds the modules from the list of parameters. Here alone does the model meet other ranks, offload
//! and weights that are stored as codes.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::ops::Range;

use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_lowbit::nn::{
    AttentionConfig, Coded, Embedding, Int8, Linear, Lora, LossHead, Norm, RandomKey, SplitLora,
    Standard, Weight,
};
use burn_lowbit::parallel::{Parallel, Split, TensorGroup, take_shard};
use burn_lowbit::{Int8Matrix, Nf4Matrix};
use neox_config::{Adapter, Frozen, Model, Parameter, Positions, Role, Storage};

use crate::block::{Block, Mlp};
use crate::codes::{stored_codes, tensor};
use crate::positions::RotaryTables;
use crate::{GptNeox, Initializer};

/// A model's shape, and how this process holds it.
#[derive(Clone, Debug)]
pub struct GptNeoxConfig<'a> {
    /// The shape.
    pub model: &'a Model,
    /// The rows of the token table.
    pub vocab: usize,
    /// That of fresh weights, and what a layer computes in if its matrix is stored as codes.
    pub dtype: DType,
    /// If set, only adapters are trained, and the blocks' matrices are stored as this says.
    pub frozen: Option<&'a Frozen>,
    /// The paths of the matrices that will be trained in INT8, and so keep any such codes that they have.
    pub trained_in_int8: HashSet<String>,
    /// How the blocks' linear layers take their products.
    pub int8: Option<Int8>,
    /// Whether the head takes its products in INT8 as it is trained.
    pub int8_head: bool,
    /// This process's place among others, which the optimizer must be given too. Each stage is parked or
    /// left out as soon as it is built.
    pub parallel: Parallel,
}

impl<'a> GptNeoxConfig<'a> {
    /// All of the model, in floats.
    pub fn new(model: &'a Model, vocab: usize) -> Self {
        Self {
            model,
            vocab,
            dtype: DType::F32,
            frozen: None,
            trained_in_int8: HashSet::new(),
            int8: None,
            int8_head: false,
            parallel: Parallel::default(),
        }
    }

    /// A fresh model. Its shards make up the model that one process would draw.
    pub fn init(&self, key: RandomKey, device: &Device) -> GptNeox {
        let mut initializer = Initializer::new(key);
        let Ok(model) = self.load::<Infallible>(device, |it| Ok(initializer.draw(it, self.dtype)));
        model
    }

    /// A model whose parameters `fetch` gives, whole and one at a time. They keep their types.
    ///
    /// A matrix that is to be stored as codes is quantised as it arrives, unless it
    /// [comes so](stored_codes).
    ///
    /// # Panics
    /// If `fetch` gives another shape than it was asked for, or the ranks cannot share the model.
    pub fn load<E>(
        &self,
        device: &Device,
        fetch: impl FnMut(&Parameter) -> Result<TensorData, E>,
    ) -> Result<GptNeox, E> {
        let (model, group) = (self.model, TensorGroup::new(&self.parallel.tensor_group));
        let listed = HashMap::new();
        let mut builder =
            Builder { config: self, group, device, fetch, listed, errors: Vec::new() };
        builder.list(0);
        let last = model.layers + 1;
        let Embedding { weight, norm, group } =
            builder.embedding("embed_in")?.expect("every model has it");
        let users = if model.tied_head { &[0, last][..] } else { &[0] };
        let embed_in =
            Embedding { weight: self.place(users, weight), norm: self.place(&[0], norm), group };
        let embed_positions = self.place(&[0], builder.embedding("embed_positions")?);
        let block = |number| Ok(self.place(&[number + 1], builder.block(number)?));
        let layers = (0..model.layers).map(block).collect::<Result<_, _>>()?;
        builder.list(last);
        let final_layer_norm = builder.norm("final_layer_norm")?.feeding(&embed_in.group);
        let head = builder.listed.remove("embed_out.weight");
        let head = head.map(|head| builder.fetch_weight(&head)).transpose()?;
        let embed_out = head.map(|weight| LossHead::new(weight, &embed_in.group));
        Ok(GptNeox {
            embed_in,
            embed_positions,
            layers,
            final_layer_norm: self.place(&[last], final_layer_norm),
            embed_out: self.place(&[last], embed_out),
            config: model.clone(),
            rotary: RotaryTables::default(),
            sinusoids: (model.positions == Positions::Sinusoidal).then(|| sinusoids(model, device)),
            vocab: self.vocab,
            int8_head: self.int8_head,
            frozen_errors: builder.errors.into(),
        })
    }

    /// A `part` that these `stages` use, as this rank keeps it.
    fn place<M: Module>(&self, stages: &[usize], part: M) -> M {
        match stages.iter().any(|stage| self.parallel.pipeline.stages.contains(stage)) {
            true => self.parallel.park(part),
            false => self.parallel.leave_out(part),
        }
    }
}

/// Makes each layer of the parameters that the list has for it.
struct Builder<'a, F> {
    config: &'a GptNeoxConfig<'a>,
    group: TensorGroup,
    device: &'a Device,
    fetch: F,
    /// Those of the stage under way that no layer has taken yet.
    listed: HashMap<String, Parameter>,
    errors: Vec<(String, f64)>,
}

impl<E, F: FnMut(&Parameter) -> Result<TensorData, E>> Builder<'_, F> {
    fn list(&mut self, stage: usize) {
        assert!(self.listed.is_empty(), "no layer takes {:?}", self.listed.keys());
        let parameters = self.config.model.stage_parameters(stage, self.config.vocab);
        self.listed.extend(parameters.into_iter().map(|it| (it.path.clone(), it)));
    }

    fn block(&mut self, number: usize) -> Result<Block, E> {
        self.list(number + 1);
        let (model, mlp_group) = (self.config.model, self.group.clone());
        let group =
            if model.splits_attention() { mlp_group.clone() } else { TensorGroup::default() };
        let path = |layer| format!("layers.{number}.{layer}");
        let attention = AttentionConfig::new(model.hidden, model.heads)
            .with_n_kv_heads(Some(model.kv_heads))
            .with_d_head(model.head_size)
            .with_window(model.window_of(number))
            .with_score_scale(model.score_scale)
            .with_score_cap(model.score_cap)
            .with_alibi(model.positions == Positions::Alibi)
            .with_dropout(model.attention_dropout);
        // As in GPT-NeoX, a layer norm takes all heads together, and the others each on its own.
        let over_heads = |norm: Norm| match standard(model) {
            Standard::Variance => norm.across(&group),
            Standard::Length => norm.by_head(model.heads / group.size()).within(&group),
            _ => norm.by_head(model.heads / group.size()),
        };
        let mut norm_if = |has: bool, layer| has.then(|| self.norm(&path(layer))).transpose();
        let qk_norm = norm_if(model.qk_norm, "attention.qk_layernorm")?;
        let q_norm = norm_if(model.head_norms, "attention.q_norm")?;
        let k_norm = norm_if(model.head_norms, "attention.k_norm")?;
        let second_norm = norm_if(!model.shared_norm, "post_attention_layernorm")?;
        let attention_output_norm = norm_if(model.post_norms, "attention_output_norm")?;
        let mlp_output_norm = norm_if(model.post_norms, "mlp_output_norm")?;
        let mut attention = attention.assemble(
            self.linear(&path("attention.query_key_value"))?,
            qk_norm.map(over_heads),
            self.linear(&path("attention.dense"))?,
            &group,
        );
        if let Some((q_norm, k_norm)) = q_norm.zip(k_norm) {
            attention = attention.with_head_norms(q_norm.within(&group), k_norm.within(&group));
        }
        Ok(Block {
            input_layernorm: self.norm(&path("input_layernorm"))?.feeding(&group),
            attention,
            attention_output_norm: attention_output_norm.map(|norm| norm.following(&group)),
            post_attention_layernorm: second_norm.map(|norm| norm.feeding(&mlp_group)),
            mlp: Mlp {
                dense_h_to_4h: self.linear(&path("mlp.dense_h_to_4h"))?.column_parallel(&mlp_group),
                dense_4h_to_h: self.linear(&path("mlp.dense_4h_to_h"))?.row_parallel(&mlp_group),
                activation: model.activation,
                gated: model.gated,
            },
            mlp_output_norm: mlp_output_norm.map(|norm| norm.following(&mlp_group)),
            // A norm at a branch's end has summed the ranks' terms already.
            groups: if model.post_norms { Default::default() } else { [group, mlp_group] },
            has_window: model.window_of(number).is_some(),
            is_parallel: model.parallel_residual,
            dropout: model.hidden_dropout,
            number,
        })
    }

    fn embedding(&mut self, layer: &str) -> Result<Option<Embedding>, E> {
        let Some(table) = self.listed.remove(&format!("{layer}.weight")) else { return Ok(None) };
        let weight = self.fetch_weight(&table)?;
        let gain = self.param(&format!("{layer}.norm.weight"))?;
        let bias = self.param(&format!("{layer}.norm.bias"))?;
        let norm = Norm::new(Standard::Variance, Model::STABLE_EPSILON, gain, bias);
        let group = self.split_of(&table).map_or_else(TensorGroup::default, |_| self.group.clone());
        Ok(Some(Embedding { weight, norm: table.is_stable.then_some(norm), group }))
    }

    fn norm(&mut self, layer: &str) -> Result<Norm, E> {
        let [gain, bias] = ["weight", "bias"].map(|name| self.param(&format!("{layer}.{name}")));
        let model = self.config.model;
        let norm = Norm::new(standard(model), model.norm_epsilon, gain?, bias?);
        Ok(if model.gains_from_one { norm.counting_from_one() } else { norm })
    }

    fn linear(&mut self, layer: &str) -> Result<Linear, E> {
        let matrix = self.listed.remove(&format!("{layer}.weight")).expect("a layer has a weight");
        let (bias, frozen) = (self.param(&format!("{layer}.bias"))?, self.config.frozen);
        let mut linear = Linear::new(self.fetch_weight(&matrix)?, bias);
        if let Some(frozen) = frozen.filter(|frozen| frozen.storage_of(&matrix).is_int8()) {
            linear = linear.frozen(frozen.outlier_threshold);
        }
        if let Some(frozen) = frozen {
            let (rows, ranks) = (&matrix.shape[..1], &self.config.parallel.tensor_group);
            let own = self.split_of(&matrix).filter(|split| split.axis == 0);
            let own = own.map(|split| split.runs(rows, ranks.rank(), ranks.size()));
            (linear.lora, linear.split_lora) =
                adapters(frozen, &matrix, own, |it| self.fetch_param(it))?;
        }
        Ok(self.config.int8.iter().fold(linear, |linear, int8| linear.with_int8(int8, layer)))
    }

    fn param<const D: usize>(&mut self, path: &str) -> Result<Option<Param<Tensor<D>>>, E> {
        self.listed.remove(path).map(|parameter| self.fetch_param(&parameter)).transpose()
    }

    fn fetch_param<const D: usize>(
        &mut self,
        parameter: &Parameter,
    ) -> Result<Param<Tensor<D>>, E> {
        self.fetch_shard(parameter).map(|data| self.floats(parameter, data))
    }

    fn floats<const D: usize>(&self, parameter: &Parameter, data: TensorData) -> Param<Tensor<D>> {
        Param::from_tensor(tensor(data, self.device)).set_require_grad(self.is_trained(parameter))
    }

    fn is_trained(&self, parameter: &Parameter) -> bool {
        self.config.frozen.is_none() || parameter.role == Role::Adapter
    }

    fn storage_of(&self, parameter: &Parameter) -> Storage {
        self.config.frozen.map_or(Storage::Float, |frozen| frozen.storage_of(parameter))
    }

    fn fetch_weight(&mut self, matrix: &Parameter) -> Result<Weight, E> {
        let (whole, storage, device) =
            (self.fetch_whole(matrix)?, self.storage_of(matrix), self.device);
        let codes = if whole.dtype().is_float() && storage != Storage::Float {
            self.freeze(matrix, tensor(whole, device), storage)
        } else {
            let own = self.shard_of(matrix, whole);
            match stored_codes(matrix, &own, device, |it| self.fetch_shard(it))? {
                Some(codes) => codes,
                None => return Ok(self.floats(matrix, own).into()),
            }
        };
        let weight = Weight::from_codes(codes, self.config.dtype, device);
        Ok(weight.set_require_grad(self.is_trained(matrix)))
    }

    /// This is the only time that the error can be measured: the floats are not kept.
    fn freeze(&mut self, matrix: &Parameter, floats: Tensor<2>, storage: Storage) -> Coded {
        let codes = match storage {
            Storage::Nf4 => Coded::Nf4(Nf4Matrix::quantize(floats.clone())),
            _ => Coded::Int8(Int8Matrix::quantize(floats.clone())),
        };
        self.errors.extend(codes.error_against(floats).map(|error| (matrix.path.clone(), error)));
        // It is cut only now, so that its scales are those of whole rows.
        let (Coded::Int8(whole), Some(_)) = (&codes, self.split_of(matrix)) else { return codes };
        let own = self.shard_of(matrix, TensorData::new(whole.codes(), whole.dims()));
        let scales =
            tensor(self.shard_of(&matrix.scales(), whole.scales().into_data()), self.device);
        Coded::Int8(Int8Matrix::from_codes(own.as_slice().expect("it is I8"), scales))
    }

    /// It is cut before it goes to the device.
    fn fetch_shard(&mut self, parameter: &Parameter) -> Result<TensorData, E> {
        self.fetch_whole(parameter).map(|whole| self.shard_of(parameter, whole))
    }

    fn fetch_whole(&mut self, parameter: &Parameter) -> Result<TensorData, E> {
        let whole = (self.fetch)(parameter)?;
        let fits = whole.dtype() == DType::U8 || whole.shape().to_vec() == parameter.shape;
        assert!(fits, "`{}` has the shape {:?}", parameter.path, whole.shape());
        Ok(whole)
    }

    fn shard_of(&self, parameter: &Parameter, whole: TensorData) -> TensorData {
        match self.split_of(parameter) {
            Some(split) => take_shard(&whole, split, &*self.config.parallel.tensor_group),
            None => whole,
        }
    }

    fn split_of<'p>(&self, parameter: &'p Parameter) -> Option<&'p Split> {
        parameter.split_among(self.config.parallel.most_shards).filter(|_| self.group.size() > 1)
    }
}

/// The adapter over all of `matrix`, or those over its parts, from the matrices that `fetch` gives. They
/// are for a rank's `own_rows` of it, if it has not all.
pub fn adapters<E>(
    frozen: &Frozen,
    matrix: &Parameter,
    own_rows: Option<Vec<Range<usize>>>,
    mut fetch: impl FnMut(&Parameter) -> Result<Param<Tensor<2>>, E>,
) -> Result<(Option<Lora>, Option<SplitLora>), E> {
    let own_rows: Vec<_> = match own_rows {
        Some(runs) => runs.into_iter().flatten().collect(),
        None => (0..matrix.shape[0]).collect(),
    };
    let mut parts = Vec::new();
    for Adapter { a, b, part } in frozen.adapters(matrix) {
        let alpha = frozen.lora.as_ref().expect("it has adapters").alpha;
        let lora = Lora::new(fetch(&a)?, fetch(&b)?, alpha);
        let Some(part) = part else { return Ok((Some(lora), None)) };
        let outputs =
            part.rows.into_iter().flatten().filter_map(|row| own_rows.binary_search(&row).ok());
        parts.push((lora, outputs.collect()));
    }
    Ok((None, (!parts.is_empty()).then(|| SplitLora::new(parts, own_rows.len()))))
}

fn standard(model: &Model) -> Standard {
    match model.norm {
        neox_config::Norm::Layer { .. } | neox_config::Norm::NonParametric => Standard::Variance,
        neox_config::Norm::Rms => Standard::MeanSquare,
        neox_config::Norm::Scale => Standard::Length,
    }
}

/// FP32 `[positions, hidden]`: in each row all the sines, then all the cosines.
fn sinusoids(config: &Model, device: &Device) -> Tensor<2> {
    let &Model { max_positions, hidden, .. } = config;
    let frequencies: Vec<f64> =
        (0..hidden / 2).map(|pair| 1e4f64.powf(-2.0 * pair as f64 / hidden as f64)).collect();
    let mut values = Vec::with_capacity(max_positions * hidden);
    for position in 0..max_positions {
        for wave in [f64::sin, f64::cos] {
            values.extend(
                frequencies.iter().map(|frequency| wave(position as f64 * frequency) as f32),
            );
        }
    }
    let data = TensorData::new(values, [max_positions, hidden]);
    Tensor::from_data(data, (&device.clone().inner(), DType::F32))
}
