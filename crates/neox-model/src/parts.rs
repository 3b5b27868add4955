//! One model on several ranks, as in Shoeybi et al.'s Megatron-LM.
//!
//! Each rank has some of the attention heads, of the MLP's inner columns and of the vocabulary.
//! All have the norms and the residual stream, to which a branch's parts are summed.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::module::Param;
use burn::tensor::{Int, Tensor};
use burn_lowbit::{ParameterMapper, Ranks, Split, map_parameters};
use lowbit_kernels::{embedding, linear_map};
use neox_config::Model;

use crate::parameters::tensor;
use crate::{GptNeox, parameter_shapes};

/// How each parameter that is split is, by its name, for `vocab` rows in the token table.
pub fn splits(config: &Model, vocab: usize) -> BTreeMap<String, Split> {
    let &Model { hidden, heads, kv_heads, intermediate, gated, .. } = config;
    let shared = hidden / heads * kv_heads;
    let qkv = if kv_heads < heads { vec![hidden, shared, shared] } else { vec![3 * hidden] };
    let split = |name: &str| {
        let mut fields = name.rsplit('.');
        let (axis, segments) = match (fields.next()?, fields.next()?) {
            ("weight", "embed_in" | "embed_out") => (0, vec![vocab]),
            (_, "query_key_value") => (0, qkv.clone()),
            (_, "dense_h_to_4h") => (0, vec![intermediate; 1 + usize::from(gated)]),
            ("weight", "dense") => (1, vec![hidden]),
            ("weight", "dense_4h_to_h") => (1, vec![intermediate]),
            _ => return None,
        };
        Some(Split { axis, segments })
    };
    let names = parameter_shapes(config, vocab).into_iter().map(|(name, _)| name);
    names.filter_map(|name| split(&name).map(|split| (name, split))).collect()
}

impl GptNeox {
    /// This process's part of a new model. A parameter that has not been drawn yet is drawn whole
    /// and cut at once, so the parts make up the model that one process would have.
    ///
    /// From here on, all of `ranks` must take every pass together, on the same tokens.
    ///
    /// # Panics
    /// If their number does not divide the heads, the MLP's width and the vocabulary, or the model
    /// has a norm across its heads.
    pub fn split_among(self, ranks: &Arc<dyn Ranks>) -> Self {
        struct Cut<'a>(BTreeMap<String, Split>, &'a dyn Ranks);

        impl ParameterMapper for Cut<'_> {
            fn map<const D: usize>(
                &mut self,
                path: &str,
                param: Param<Tensor<D>>,
            ) -> Param<Tensor<D>> {
                let Some(split) = self.0.get(path) else { return param };
                let (device, whole) = (param.device(), param.val());
                drop(param);
                Param::from_tensor(tensor(split.take(&whole.into_data(), self.1), &device))
            }
        }

        if ranks.size() == 1 {
            return self;
        }
        let mut cut = Cut(splits(self.config(), self.vocab()), &**ranks);
        map_parameters(self, &mut cut).held_by(ranks)
    }

    pub(crate) fn held_by(mut self, ranks: &Arc<dyn Ranks>) -> Self {
        let &Model { kv_heads, qk_norm, .. } = self.config();
        let fits = ranks.size() == 1 || kv_heads.is_multiple_of(ranks.size()) && !qk_norm;
        assert!(fits, "its heads cannot be split among {} ranks", ranks.size());
        self.parts = Parts((ranks.size() > 1).then(|| ranks.clone()));
        self
    }
}

/// The ranks that share a model, if it is split. Where it is not, each method is the plain thing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Parts(pub Option<Arc<dyn Ranks>>);

impl Parts {
    pub fn count(&self) -> usize {
        self.0.as_ref().map_or(1, |ranks| ranks.size())
    }

    pub fn index(&self) -> usize {
        self.0.as_ref().map_or(0, |ranks| ranks.rank())
    }

    /// `x` as the input of a split branch. Each rank finds a part of its gradient.
    pub fn enter(&self, x: Tensor<2>) -> Tensor<2> {
        let Some(ranks) = self.0.clone() else { return x };
        linear_map(x, |x| x, move |grad| ranks.sum(grad))
    }

    /// The output of a split branch, from this rank's part of it.
    pub fn leave(&self, part: Tensor<2>) -> Tensor<2> {
        let Some(ranks) = &self.0 else { return part };
        linear_map(part, |part| ranks.sum(part), |grad| grad)
    }

    /// The bias of a layer whose outputs are summed. One rank adds it, and all learn its gradient.
    pub fn once(&self, bias: Tensor<1>) -> Tensor<1> {
        let Some(ranks) = &self.0 else { return bias };
        linear_map(
            bias,
            |bias| if ranks.rank() == 0 { bias } else { bias.zeros_like() },
            |grad| grad,
        )
    }

    /// The rows of a table of which this rank has an equal run.
    pub fn look_up(&self, table: Tensor<2>, ids: Tensor<1, Int>) -> Tensor<2> {
        let Some(ranks) = &self.0 else { return embedding(table, ids) };
        let ([rows, width], [tokens]) = (table.dims(), ids.dims());
        let is_foreign = ids.clone().div_scalar(rows as i32).not_equal_elem(ranks.rank() as i32);
        let is_foreign = is_foreign.reshape([tokens, 1]).expand([tokens, width]);
        let own = move |x: Tensor<2>| x.mask_fill(is_foreign.clone(), 0.0);
        // Spread over the table, since one row for all foreign tokens would be summed in turn.
        let found = embedding(table, ids.remainder_scalar(rows as i32));
        self.leave(linear_map(found, own.clone(), own))
    }

    /// All columns, from this rank's run of them. Not differentiable.
    pub fn join_columns(&self, part: Tensor<2>) -> Tensor<2> {
        let Some(ranks) = &self.0 else { return part };
        let [rows, columns] = part.dims();
        let all = ranks.gather(part).reshape([ranks.size(), rows, columns]);
        all.swap_dims(0, 1).reshape([rows, ranks.size() * columns])
    }
}
