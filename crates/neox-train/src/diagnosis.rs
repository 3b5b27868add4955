//! Takes a step that overflowed once more, to find the micro batch and the layer where it began.

use std::collections::{HashMap, HashSet};

use burn::module::{Module, Param, ParamId};
use burn::tensor::{DType, Gradients, Tensor};
use burn_lowbit::Parallel;
use burn_lowbit::optim::GradientSums;
use burn_lowbit::parameters::{ParameterVisitor, visit_parameters};
use burn_lowbit::pass::{Schedule, Sink, Task};
use lowbit_kernels::SquareSums;
use neox_config::Update;
use neox_model::TokenBatch;

use crate::{Error, Trainer};

impl Trainer {
    /// The first of this replica's micro batches that overflows in step `step`, unless another replica has
    /// an earlier one, and its first values that are not finite, in words. With empty `sums` of its loss scale the step comes out the same
    /// again, unless it has updated some stages in its backward pass.
    pub(crate) fn diagnose(
        &self,
        step: u64,
        micro_batches: &[TokenBatch],
        sums: GradientSums,
    ) -> Result<Option<(u64, String)>, Error> {
        let parallel = self.optimizer.parallel();
        let is_frugal = parallel.parks_weights() || parallel.offload.updates_on_host();
        let has_room = self.update == Update::AfterBackward && !is_frugal;
        let mut probe = Probe { sums: sums.kept_here(), has_room, squares: HashMap::new() };
        for (own, keyed @ (batch, noise)) in self.keyed(step, micro_batches).iter().enumerate() {
            let tasks = Schedule { micro_batches: 1, ..self.schedule }.tasks_in(&parallel.pipeline);
            self.model.run_pass(self.executor(), tasks, std::slice::from_ref(keyed), &mut probe);
            // Gradients flow from the last layer to the first, and so does an overflow.
            let parameter = self.non_finite(Some(&probe.squares))?.pop();
            // Replicas that divide the weights take every pass together.
            if parallel.replicas.sum_numbers(&[f64::from(parameter.is_some())]) == [0.0] {
                continue;
            }
            let layer = self.model.first_non_finite(parallel, batch, Some(*noise));
            let weights = self.non_finite(None)?;
            let describe = |parameter| {
                let Some(layer) = layer else { return format!("the gradient of `{parameter}`") };
                let weight = weights.iter().find(|path| path.starts_with(&format!("{layer}.")));
                let cause =
                    weight.map_or(String::new(), |it| format!("the weight `{it}`, and so "));
                format!("{cause}the output of `{layer}`")
            };
            return Ok(parameter.map(|it| (self.place_of(own), describe(it))));
        }
        Ok(None)
    }

    /// The paths of the parameters whose `gradients` are not finite, or else whose weights.
    fn non_finite(&self, gradients: Option<&ById>) -> Result<Vec<String>, Error> {
        let parallel = self.optimizer.parallel();
        let mut squares = Squares { parallel, gradients, paths: Vec::new(), sums: Vec::new() };
        visit_parameters(&self.model, &mut squares);
        let sums: Vec<f64> =
            Tensor::cat(squares.sums, 0).try_into_vec_as().map_err(burn_lowbit::Error::device)?;
        // The shards of a model take the next pass together, or not at all.
        let sums = parallel.sum_over_model(&sums);
        let paths = squares.paths.into_iter().zip(sums);
        Ok(paths.filter_map(|(path, sum)| (!sum.is_finite()).then_some(path)).collect())
    }
}

/// Sums of squares.
type ById = HashMap<ParamId, Tensor<1>>;

fn sum_of_squares<const D: usize>(tensor: Tensor<D>) -> Option<Tensor<1>> {
    let mut sum = SquareSums::default();
    sum.push(tensor);
    sum.finish()
}

/// Measures each stage's gradients as they come.
struct Probe {
    sums: GradientSums,
    /// Whether the run has room to keep them, and so to find a sum over micro batches that overflows.
    has_room: bool,
    squares: ById,
}

impl<S: Module> Sink<S> for Probe {
    fn seed(&mut self, loss: Tensor<1>) -> Tensor<1> {
        self.sums.scale_loss(loss)
    }

    fn take(
        &mut self,
        _: Task,
        stage: S,
        gradients: &mut Gradients,
        shared: &HashSet<ParamId>,
    ) -> S {
        self.sums.collect(&stage, gradients);
        visit_parameters(&stage, self);
        if !self.has_room {
            drop(self.sums.split_off(&stage, shared));
        }
        stage
    }
}

impl ParameterVisitor for Probe {
    fn visit<const D: usize>(&mut self, _: &str, param: &Param<Tensor<D>>) {
        // One at a time, since an unscaled gradient is a copy.
        let sum = self.sums.unscaled(param).and_then(sum_of_squares);
        self.squares.extend(sum.map(|sum| (param.id, sum)));
    }
}

struct Squares<'a> {
    parallel: &'a Parallel,
    gradients: Option<&'a ById>,
    paths: Vec<String>,
    sums: Vec<Tensor<1>>,
}

impl ParameterVisitor for Squares<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        let sum = match self.gradients {
            Some(gradients) => gradients.get(&param.id).cloned(),
            None => sum_of_squares(self.parallel.fetch(param).val()),
        };
        // Another rank of a pipeline may have it.
        let zero = || Tensor::zeros([1], (&param.device().inner(), DType::F32));
        self.paths.push(path.to_owned());
        self.sums.push(sum.unwrap_or_else(zero));
    }
}
