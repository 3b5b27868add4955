//! Giving the blocks' linear layers INT8 products, or frozen INT8 weights and adapters.

use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_lowbit::{FrozenWeight, Int8, Int8Matrix, Lora, ParameterVisitor, visit_parameters};
use lowbit_kernels::RandomKey;
use neox_config::{Frozen, Model};

use crate::GptNeox;
use crate::block::Block;
use crate::init::Initializer;
use crate::parameters::tensor;

/// What follows a layer's path in the name of its frozen weight's scales.
pub const SCALES_SUFFIX: &str = ".frozen.scales";
/// And in the names of its adapter's matrices, `[rank, inputs]` and `[outputs, rank]`.
pub const LORA_SUFFIXES: [&str; 2] = [".lora.a", ".lora.b"];

/// The `[outputs, inputs]` of each of [`LINEAR_LAYERS`](neox_config::LINEAR_LAYERS).
pub fn linear_shapes(config: &Model) -> [[usize; 2]; 4] {
    let &Model { hidden, intermediate, .. } = config;
    [
        [config.qkv_width(), hidden],
        [hidden, hidden],
        [config.first_mlp_width(), hidden],
        [hidden, intermediate],
    ]
}

impl GptNeox {
    /// Has the blocks' linear layers take their products as `int8` says. The head is left out.
    pub fn with_int8(mut self, int8: &Int8) -> Self {
        for (path, linear) in self.layers.iter_mut().flat_map(Block::linears_mut) {
            linear.int8 =
                linear.weight.as_ref().and_then(|weight| int8.for_layer(&path, weight.id));
        }
        self
    }

    /// [`load`](Self::load) for a model in which only adapters are trained, if it has any.
    ///
    /// A weight that is to be INT8 is quantised as it arrives. If `fetch` gives `I8` for it, those
    /// are its codes, and it is asked for their FP32 [scales](SCALES_SUFFIX) next. Adapters are
    /// drawn in FP32 from `fresh`, or without that [fetched](LORA_SUFFIXES) too.
    pub fn load_frozen<E>(
        config: &Model,
        vocab: usize,
        frozen: &Frozen,
        fresh: Option<RandomKey>,
        device: &Device,
        mut fetch: impl FnMut(&str, &[usize]) -> Result<TensorData, E>,
    ) -> Result<Self, E> {
        let mut model = Self::new(config, vocab, RandomKey::new(0), device);
        for (path, linear) in model.layers.iter_mut().flat_map(Block::linears_mut) {
            linear.weight.take_if(|_| !frozen.skip.has(&path));
        }
        let mut model = model.filled(&mut fetch)?.no_grad();

        let mut initializer = fresh.map(|key| Initializer::new(key, device));
        let linears = model.layers.iter_mut().flat_map(Block::linears_mut);
        for ((path, linear), shape) in linears.zip(linear_shapes(config).into_iter().cycle()) {
            let mut fetch =
                |suffix: &str, shape: &[usize]| fetch(&format!("{path}{suffix}"), shape);
            if linear.weight.is_none() {
                let weight = fetch(".weight", &shape)?;
                let matrix = if weight.dtype() == DType::I8 {
                    let scales = tensor(fetch(SCALES_SUFFIX, &shape[..1])?, device);
                    Int8Matrix::from_codes(weight.as_slice().expect("it is I8"), scales)
                } else {
                    Int8Matrix::quantize(tensor(weight, device))
                };
                linear.frozen = Some(FrozenWeight::new(matrix, frozen.outlier_threshold));
            }
            let Some(lora) = frozen.lora_of(&path) else { continue };
            let [a, b] = match &mut initializer {
                Some(initializer) => initializer.adapter(shape, lora.rank),
                None => [
                    fetch(LORA_SUFFIXES[0], &[lora.rank, shape[1]])?,
                    fetch(LORA_SUFFIXES[1], &[shape[0], lora.rank])?,
                ]
                .map(|data| Param::from_tensor(tensor(data, device))),
            };
            linear.lora = Some(Lora::new(a, b, lora.alpha));
        }
        Ok(model)
    }

    /// Each weight that is frozen in INT8, by the name that it has in floats.
    pub fn int8_weights(&self) -> impl Iterator<Item = (String, Int8Matrix)> {
        let linears = self.layers.iter().flat_map(Block::linears);
        linears
            .filter_map(|(path, linear)| Some((path + ".weight", linear.frozen.as_ref()?.matrix())))
    }

    /// The bytes of all its parameters: trained, frozen and INT8.
    pub fn weight_bytes(&self) -> usize {
        struct Floats(usize);

        impl ParameterVisitor for Floats {
            fn visit<const D: usize>(&mut self, _: &str, param: &Param<Tensor<D>>) {
                self.0 += param.shape().num_elements() * param.dtype().size();
            }
        }

        let mut floats = Floats(0);
        visit_parameters(self, &mut floats);
        let words = self.int8_weights().map(|(_, matrix)| matrix.words().shape().num_elements());
        floats.0 + size_of::<i32>() * words.sum::<usize>()
    }
}
