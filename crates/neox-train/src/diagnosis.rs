//! Takes a step that overflowed once more, to find the micro batch and the layer where it began.

use burn::module::Param;
use burn::tensor::Tensor;
use burn_lowbit::optim::GradientSums;
use burn_lowbit::parameters::{ParameterVisitor, visit_parameters};
use burn_lowbit::pass::Schedule;
use lowbit_kernels::SquareSums;
use neox_model::TokenBatch;

use crate::{Error, Trainer};

impl Trainer {
    /// The first of this replica's micro batches that overflows in step `step`, and its first values
    /// that are not finite, in words. A skipped step changes no weight, so with empty `sums` of its
    /// loss scale it comes out the same again.
    pub(crate) fn diagnose(
        &self,
        step: u64,
        micro_batches: &[TokenBatch],
        sums: GradientSums,
    ) -> Result<Option<(u64, String)>, Error> {
        let mut sums = sums.kept_here();
        for (own, keyed @ (batch, noise)) in self.keyed(step, micro_batches).iter().enumerate() {
            let (index, schedule) =
                (self.place_of(own), Schedule { micro_batches: 1, ..self.schedule });
            self.model.run_pass(schedule.tasks(), std::slice::from_ref(keyed), &mut sums);
            // Gradients flow from the last layer to the first, and so does an overflow.
            let Some(parameter) = self.non_finite(Some(&sums))?.pop() else {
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
    fn non_finite(&self, gradients: Option<&GradientSums>) -> Result<Vec<String>, Error> {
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

struct Squares<'a> {
    gradients: Option<&'a GradientSums>,
    paths: Vec<String>,
    sums: Vec<Tensor<1>>,
}

impl ParameterVisitor for Squares<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        // One at a time, since an unscaled gradient is a copy.
        let mut sum = SquareSums::default();
        match self.gradients {
            Some(gradients) => gradients.unscaled(param).into_iter().for_each(|it| sum.push(it)),
            None => sum.push(param.val()),
        }
        if let Some(sum) = sum.finish() {
            self.paths.push(path.to_owned());
            self.sums.push(sum);
        }
    }
}
