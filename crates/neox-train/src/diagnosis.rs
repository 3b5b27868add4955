//! Takes a step that overflowed once more, to find the micro batch and the layer where it began.

use std::collections::{HashMap, HashSet};

use burn::module::{Module, Param, ParamId};
use burn::tensor::{Gradients, Tensor};
use burn_lowbit::optim::GradientSums;
use burn_lowbit::parameters::{ParameterVisitor, visit_parameters};
use burn_lowbit::pass::{Schedule, Sink, Task};
use lowbit_kernels::SquareSums;
use neox_config::Update;
use neox_model::TokenBatch;

use crate::{Error, Trainer};

impl Trainer {
    /// The first of this replica's micro batches that overflows in step `step`, and its first values
    /// that are not finite, in words. With empty `sums` of its loss scale the step comes out the same
    /// again, unless it has updated some stages in its backward pass.
    pub(crate) fn diagnose(
        &self,
        step: u64,
        micro_batches: &[TokenBatch],
        sums: GradientSums,
    ) -> Result<Option<(u64, String)>, Error> {
        let has_room = self.update == Update::AfterBackward;
        let mut probe = Probe { sums: sums.kept_here(), has_room, squares: HashMap::new() };
        for (own, keyed @ (batch, noise)) in self.keyed(step, micro_batches).iter().enumerate() {
            let (index, schedule) =
                (self.place_of(own), Schedule { micro_batches: 1, ..self.schedule });
            self.model.run_pass(schedule.tasks(), std::slice::from_ref(keyed), &mut probe);
            // Gradients flow from the last layer to the first, and so does an overflow.
            let Some(parameter) = self.non_finite(Some(&probe.squares))?.pop() else {
                continue;
            };
            let Some(layer) = self.model.first_non_finite(batch, Some(*noise)) else {
                return Ok(Some((index, format!("the gradient of `{parameter}`"))));
            };
            let prefix = format!("{layer}.");
            let weight = self.non_finite(None)?.into_iter().find(|path| path.starts_with(&prefix));
            let cause = weight.map_or(String::new(), |it| format!("the weight `{it}`, and so "));
            return Ok(Some((index, format!("{cause}the output of `{layer}`"))));
        }
        Ok(None)
    }

    /// The paths of the parameters whose `gradients` are not finite, or else whose weights.
    fn non_finite(&self, gradients: Option<&ById>) -> Result<Vec<String>, Error> {
        let mut squares = Squares { gradients, paths: Vec::new(), sums: Vec::new() };
        visit_parameters(&self.model, &mut squares);
        let sums: Vec<f64> =
            Tensor::cat(squares.sums, 0).try_into_vec_as().map_err(burn_lowbit::Error::device)?;
        // The shards of a model take the next pass together, or not at all.
        let sums = self.optimizer.parallel().tensor_group.sum_numbers(&sums);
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
    gradients: Option<&'a ById>,
    paths: Vec<String>,
    sums: Vec<Tensor<1>>,
}

impl ParameterVisitor for Squares<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        let sum = match self.gradients {
            Some(gradients) => gradients.get(&param.id).cloned(),
            None => sum_of_squares(param.val()),
        };
        if let Some(sum) = sum {
            self.paths.push(path.to_owned());
            self.sums.push(sum);
        }
    }
}
