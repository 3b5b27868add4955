//! The figures that a config can ask for about every parameter.

use burn::module::Param;
use burn::tensor::Tensor;
use burn_lowbit::{GradientSums, ParameterVisitor, visit_parameters};
use lowbit_kernels::SquareSums;
use neox_config::TensorBoard;
use neox_model::GptNeox;

use crate::Error;

/// Each figure with its tag. All of them cost one wait for the device.
pub(super) fn measure(
    wanted: &TensorBoard,
    model: &GptNeox,
    gradients: &GradientSums,
) -> Result<Vec<(String, f64)>, Error> {
    let mut measure = Measure { wanted, gradients, tags: Vec::new(), values: Vec::new() };
    visit_parameters(model, &mut measure);
    if measure.values.is_empty() {
        return Ok(Vec::new());
    }
    let values: Vec<f64> = Tensor::cat(measure.values, 0)
        .try_into_vec_as()
        .map_err(|error| burn_lowbit::Error::Device(error.to_string()))?;
    Ok(measure.tags.into_iter().zip(values).collect())
}

/// On CUDA, the first of Burn's own reductions runs throughput probes that take gigabytes.
fn sum_of_squares<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    let mut sums = SquareSums::default();
    sums.push(tensor);
    sums.finish().expect("it has one tensor")
}

struct Measure<'a> {
    wanted: &'a TensorBoard,
    gradients: &'a GradientSums,
    tags: Vec<String>,
    values: Vec<Tensor<1>>,
}

impl ParameterVisitor for Measure<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        let TensorBoard { gradient_norms, gradient_zeros, parameter_norms, .. } = *self.wanted;
        let mut add = |group, value| {
            self.tags.push(format!("{group}/{path}"));
            self.values.push(value);
        };
        let norm = |tensor| sum_of_squares::<D>(tensor).sqrt();
        if parameter_norms {
            add("parameter_norms", norm(param.val()));
        }
        if (gradient_norms || gradient_zeros)
            && let Some(gradient) = self.gradients.unscaled(param)
        {
            if gradient_zeros {
                let zeros = sum_of_squares(gradient.clone().equal_elem(0.0).float());
                add("pct_grad_zeros", zeros * (100.0 / gradient.shape().num_elements() as f64));
            }
            if gradient_norms {
                add("gradient_norms", norm(gradient));
            }
        }
    }
}
