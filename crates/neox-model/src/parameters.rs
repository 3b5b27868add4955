//! A model's parameters by name: how many, their shapes, and filling them from elsewhere.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::module::Param;
use burn::tensor::{Device, Tensor, TensorData};
use burn_lowbit::{
    Alone, ParameterMapper, ParameterVisitor, Ranks, Split, map_parameters, visit_parameters,
};
use lowbit_kernels::RandomKey;
use neox_config::{Model, Positions};

use crate::layers::Norm;
use crate::{GptNeox, splits};

/// How many parameters a model has, with `vocab` rows in its token table. It takes no memory, and
/// holds for models that no machine could build.
pub fn parameter_count(config: &Model, vocab: usize) -> u128 {
    let [layers, hidden, inner, vocab, qkv] =
        [config.layers, config.hidden, config.intermediate, vocab, config.qkv_width()]
            .map(|n| n as u128);
    let linear = |inputs: u128, outputs: u128, bias| (inputs + u128::from(bias)) * outputs;
    let norm = Norm::lengths(config.norm, config.hidden).iter().sum::<usize>() as u128;
    let block = linear(hidden, qkv + hidden, config.attention_bias)
        + linear(hidden, config.first_mlp_width() as u128, config.mlp_bias)
        + linear(inner, hidden, config.mlp_bias)
        + norm * (1 + u128::from(!config.shared_norm) + u128::from(config.qk_norm));
    let positions =
        if config.positions == Positions::Learned { config.max_positions as u128 } else { 0 };
    let tables = if config.tied_head { vocab } else { 2 * vocab } + positions;
    let stable =
        u128::from(config.stable_tokens) + u128::from(config.stable_positions && positions > 0);
    layers * block + (tables + 2 * stable) * hidden + norm
}

/// The name and shape of each of those parameters, in the order of [`GptNeox::load`].
pub fn parameter_shapes(config: &Model, vocab: usize) -> Vec<(String, Vec<usize>)> {
    struct Shapes(Vec<(String, Vec<usize>)>);

    impl ParameterVisitor for Shapes {
        fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
            self.0.push((path.to_owned(), param.lazy_shape().to_vec()));
        }
    }

    // Fixed tables of positions are no parameters, and would be worked out at once.
    let positions =
        if config.positions == Positions::Learned { config.positions } else { Positions::None };
    let config = Model { positions, ..config.clone() };
    let mut shapes = Shapes(Vec::new());
    visit_parameters(
        &GptNeox::new(&config, vocab, RandomKey::new(0), &Device::flex()),
        &mut shapes,
    );
    shapes.0
}

impl GptNeox {
    /// A model whose parameters come from `fetch`, which is asked for one name and shape at a
    /// time. They keep the type that it gives them, which must be the same for all.
    ///
    /// # Panics
    /// If `fetch` returns another shape than it was asked for.
    pub fn load<E>(
        config: &Model,
        vocab: usize,
        device: &Device,
        fetch: impl FnMut(&str, &[usize]) -> Result<TensorData, E>,
    ) -> Result<Self, E> {
        Self::new(config, vocab, RandomKey::new(0), device).filled(fetch)
    }

    /// This process's [part](Self::split_among) of that model. `fetch` gives whole tensors, which
    /// are cut before they go to the device.
    pub fn load_part<E>(
        config: &Model,
        vocab: usize,
        ranks: &Arc<dyn Ranks>,
        device: &Device,
        fetch: impl FnMut(&str, &[usize]) -> Result<TensorData, E>,
    ) -> Result<Self, E> {
        let splits = if ranks.size() > 1 { splits(config, vocab) } else { BTreeMap::new() };
        let loader = Loader { fetch, splits, ranks: &**ranks, fault: None };
        Ok(Self::new(config, vocab, RandomKey::new(0), device).filled_by(loader)?.held_by(ranks))
    }

    pub(crate) fn filled<E>(
        self,
        fetch: impl FnMut(&str, &[usize]) -> Result<TensorData, E>,
    ) -> Result<Self, E> {
        self.filled_by(Loader { fetch, splits: BTreeMap::new(), ranks: &Alone, fault: None })
    }

    fn filled_by<E>(
        self,
        mut loader: Loader<impl FnMut(&str, &[usize]) -> Result<TensorData, E>, E>,
    ) -> Result<Self, E> {
        let model = map_parameters(self, &mut loader);
        loader.fault.map_or(Ok(model), Err)
    }
}

struct Loader<'a, F, E> {
    fetch: F,
    splits: BTreeMap<String, Split>,
    ranks: &'a dyn Ranks,
    /// A mapper cannot return an error, so it keeps the first and leaves the rest undone.
    fault: Option<E>,
}

impl<F: FnMut(&str, &[usize]) -> Result<TensorData, E>, E> ParameterMapper for Loader<'_, F, E> {
    fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let shape = param.lazy_shape();
        if self.fault.is_none() {
            match (self.fetch)(path, &shape.to_vec()) {
                Ok(data) => {
                    assert_eq!(*data.shape(), shape, "the shape of `{path}`");
                    let split = self.splits.get(path);
                    let data = split.into_iter().fold(data, |data, it| it.take(&data, self.ranks));
                    return Param::from_tensor(tensor(data, &param.lazy_device()));
                }
                Err(fault) => self.fault = Some(fault),
            }
        }
        param
    }
}

/// `data` on `device`, in its own type and not the device's default.
pub(crate) fn tensor<const D: usize>(data: TensorData, device: &Device) -> Tensor<D> {
    let dtype = data.dtype();
    Tensor::from_data(data, (device, dtype))
}
