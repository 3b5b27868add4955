//! Logs each step, and the figures of each parameter that TensorBoard is asked for.

use burn::module::Param;
use burn::tensor::Tensor;
use burn_lowbit::Lowbit;
use burn_lowbit::optim::GradientSums;
use burn_lowbit::parameters::{ParameterVisitor, visit_parameters};
use lowbit_kernels::SquareSums;
use neox_config::TensorBoard;
use neox_metrics::Row;

use super::{Observer, Outcome, Taken};
use crate::learner::Model;
use crate::session::Session;
use crate::{Error, Trainer};

pub(crate) struct Logging;

impl Observer for Logging {
    fn before_update(&mut self, session: &mut Session, model: &Model) -> Outcome {
        let (Some(wanted), Some(gradients)) = (&session.run.tensorboard, &mut *model.gradients())
        else {
            return Ok(());
        };
        let figures = parameter_figures(wanted, &model.trainer(), gradients)?;
        if figures.is_empty() {
            return Ok(());
        }
        let (step, board) = (session.at.step + 1, session.logs.board.as_mut());
        session.groups.agree(board.map_or(Ok(()), |board| board.write(step, figures)))
    }

    fn after_step(&mut self, session: &mut Session, _: &Model, taken: &Taken) -> Outcome {
        session.record(Row::Step(taken.row.clone()))
    }
}

/// Each figure with its tag, of the weights before a step's update and its gradients before
/// clipping. All of them cost one wait for the device, and every rank must take part.
fn parameter_figures(
    wanted: &TensorBoard,
    Trainer { model, optimizer, .. }: &Trainer,
    gradients: &mut GradientSums,
) -> Result<Vec<(String, f64)>, Error> {
    gradients.finish(model);
    let mut measure =
        Measure { wanted, optimizer, gradients, figures: Vec::new(), sums: Vec::new() };
    visit_parameters(model, &mut measure);
    if measure.sums.is_empty() {
        return Ok(Vec::new());
    }
    let own: Vec<f64> =
        Tensor::cat(measure.sums, 0).try_into_vec_as().map_err(burn_lowbit::Error::device)?;
    let sums = optimizer.parallel().sum_numbers(&own);
    let value = |(Figure { tag, copies, elements }, sum): (Figure, f64)| {
        let sum = sum / copies as f64;
        (tag, elements.map_or(sum.sqrt(), |len| 100.0 * (1.0 - sum / len as f64)))
    };
    Ok(measure.figures.into_iter().zip(sums).map(value).collect())
}

/// On CUDA, the first of Burn's own reductions runs throughput probes that take gigabytes.
fn sum_of_squares<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    let mut sums = SquareSums::default();
    sums.push(tensor);
    sums.finish().expect("it has one tensor")
}

/// What becomes of a sum over all ranks.
struct Figure {
    tag: String,
    /// How many ranks count each element.
    copies: usize,
    /// For a share of zeros, how many elements there are; the sum counts the others. Without this,
    /// it is a norm's square.
    elements: Option<usize>,
}

struct Measure<'a> {
    wanted: &'a TensorBoard,
    optimizer: &'a Lowbit,
    gradients: &'a GradientSums,
    figures: Vec<Figure>,
    sums: Vec<Tensor<1>>,
}

impl ParameterVisitor for Measure<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        let TensorBoard { gradient_norms, gradient_zeros, parameter_norms, .. } = *self.wanted;
        let (copies, parallel) = (self.optimizer.copies(path), self.optimizer.parallel());
        let mut add = |group, tensor, copies, elements| {
            self.figures.push(Figure { tag: format!("{group}/{path}"), copies, elements });
            self.sums.push(sum_of_squares::<D>(tensor));
        };
        if parameter_norms {
            add("parameter_norms", param.val(), copies.weight, None);
        }
        if (gradient_norms || gradient_zeros)
            && let Some(gradient) = self.gradients.unscaled(param)
        {
            if gradient_zeros {
                let is_split = parallel.splits.contains_key(path);
                let shards = if is_split { parallel.tensor_group.size() } else { 1 };
                let elements = param.shape().num_elements() * shards;
                let others = gradient.clone().not_equal_elem(0.0).float();
                add("pct_grad_zeros", others, copies.gradient, Some(elements));
            }
            if gradient_norms {
                add("gradient_norms", gradient, copies.gradient, None);
            }
        }
    }
}
