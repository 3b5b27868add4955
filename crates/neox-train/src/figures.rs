//! The figures of each parameter that TensorBoard is asked for: of the weights before a step's
//! update, and of its gradients before clipping.

use std::collections::HashMap;

use burn::module::Param;
use burn::tensor::{DType, Tensor};
use burn_lowbit::nn::Weight;
use burn_lowbit::optim::{GradientSums, GradientVisitor};
use burn_lowbit::parameters::{ParameterVisitor, visit_parameters};
use burn_lowbit::{Lowbit, Parallel};
use lowbit_kernels::{SquareSums, moved};
use neox_config::TensorBoard;

use crate::Trainer;

#[derive(Clone, Copy)]
enum Figure {
    WeightNorm,
    GradientNorm,
    GradientZeros,
}

/// Those of one step, as sums of squares that are still on the device.
pub(crate) struct Figures {
    gradient_norms: bool,
    gradient_zeros: bool,
    taken: Vec<(Figure, String)>,
    sums: Vec<Tensor<1>>,
}

impl Figures {
    /// Takes the `wanted` figures of the weights. Those of the gradients it takes as their visitor.
    pub fn new(wanted: &TensorBoard, Trainer { model, optimizer, .. }: &Trainer) -> Self {
        let TensorBoard { gradient_norms, gradient_zeros, .. } = *wanted;
        let mut figures =
            Self { gradient_norms, gradient_zeros, taken: Vec::new(), sums: Vec::new() };
        if wanted.parameter_norms {
            let codes = model.coded_weights().map(|(it, weight)| (it.path, weight)).collect();
            let parallel = optimizer.parallel();
            visit_parameters(model, &mut Weights { figures: &mut figures, parallel, codes });
        }
        figures
    }

    /// Each with its tag. All of them cost one wait for the device, and every rank must take part.
    pub fn read(self, optimizer: &Lowbit) -> Result<Vec<(String, f64)>, burn_lowbit::Error> {
        if self.sums.is_empty() {
            return Ok(Vec::new());
        }
        let own: Vec<f64> =
            Tensor::cat(self.sums, 0).try_into_vec_as().map_err(burn_lowbit::Error::device)?;
        let value = |((figure, path), sum): ((Figure, String), f64)| {
            let copies = optimizer.copies(&path);
            let (group, value) = match figure {
                Figure::WeightNorm => ("parameter_norms", (sum / copies.weight as f64).sqrt()),
                Figure::GradientNorm => ("gradient_norms", (sum / copies.gradient as f64).sqrt()),
                Figure::GradientZeros => {
                    let elements = optimizer.elements(&path).expect("it has a gradient");
                    let others = sum / copies.gradient as f64;
                    ("pct_grad_zeros", 100.0 * (1.0 - others / elements as f64))
                }
            };
            (format!("{group}/{path}"), value)
        };
        Ok(self.taken.into_iter().zip(optimizer.parallel().sum_numbers(&own)).map(value).collect())
    }

    /// On CUDA, the first of Burn's own reductions runs throughput probes that take gigabytes.
    fn add<const D: usize>(&mut self, figure: Figure, path: &str, tensor: Tensor<D>) {
        let mut sums = SquareSums::default();
        sums.push(tensor);
        // Offloaded gradients are on the host.
        let beside_the_first =
            |sum| self.sums.first().iter().fold(sum, |sum, it| moved(sum, &it.device()));
        self.sums.extend(sums.finish().map(beside_the_first));
        self.taken.push((figure, path.to_owned()));
    }
}

struct Weights<'a> {
    figures: &'a mut Figures,
    parallel: &'a Parallel,
    /// By the paths of the parameters that stand in for them.
    codes: HashMap<String, &'a Weight>,
}

impl ParameterVisitor for Weights<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        let held = self.codes.get(path).filter(|&&weight| self.parallel.holds(weight));
        match held.and_then(|&weight| self.parallel.fetch(weight).codes()) {
            Some(codes) => self.figures.add(Figure::WeightNorm, path, codes.dequantize(DType::F32)),
            None => self.figures.add(Figure::WeightNorm, path, self.parallel.fetch(param).val()),
        }
    }
}

impl GradientVisitor for Figures {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>, sums: &GradientSums) {
        if (self.gradient_norms || self.gradient_zeros)
            && let Some(gradient) = sums.unscaled(param)
        {
            if self.gradient_zeros {
                self.add(Figure::GradientZeros, path, gradient.clone().not_equal_elem(0.0).float());
            }
            if self.gradient_norms {
                self.add(Figure::GradientNorm, path, gradient);
            }
        }
    }
}
