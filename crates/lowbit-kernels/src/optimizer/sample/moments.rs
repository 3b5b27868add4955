//! A sample's moments: decoded, and advanced by the kernel itself.

use burn::tensor::{DType, Device, Tensor, TensorData};
use lowbit_spec::rules::RuleConfig;
use lowbit_spec::{StateFormat, WeightFormat};

use super::Sample;
use crate::optimizer::decoded::{Decoded, decode, planes};
use crate::optimizer::layout::Part;
use crate::optimizer::{Flat, Gate, Layout, ParameterState, Step, muon};

impl Sample {
    /// `epsilon` is that of the update which stored them.
    pub(super) fn moments(&self, epsilon: f32) -> Decoded {
        let Layout { len, state, .. } = self.layout;
        if state != StateFormat::Float32 {
            return decode(
                &self.layout,
                &self.codes(),
                &self.parts[Part::Scales as usize],
                epsilon,
            );
        }
        let values = &self.parts[Part::Moments as usize];
        planes(&self.layout, |plane| values[plane * self.layout.padded_len()..][..len].to_vec())
    }

    /// The quantised moments that `step` would store. `grads` are as the rule gets them.
    pub(super) fn stored_after(&self, step: &Step, grads: &[f32], epsilon: f32) -> Decoded {
        let layout = Layout { dtype: DType::F32, weights: WeightFormat::Master, ..self.layout };
        let (codes, scales) = (self.codes(), &self.parts[Part::Scales as usize][..]);
        let device = Device::flex();
        let parts = [TensorData::from(&codes[..]), TensorData::from(scales)];
        let state =
            ParameterState::from_tensors(layout, parts.map(|it| Flat::from_data(it, &device)));
        let grad = Tensor::<1>::from_data(grads, (&device, DType::F32));
        let step = Step { gradient_factor: 1.0, ..*step };
        // Only the moments are wanted, and a sample is no matrix.
        let step = match step.rule {
            RuleConfig::Muon(rule) => Step { rule: muon::summing(rule), ..step },
            _ => step,
        };
        let (_, state) = Gate::default().step(grad.zeros_like(), grad, state, &step);
        let parts: Vec<_> = state.tensors().map(|(_, tensor)| tensor.to_data()).collect();
        let scales = parts[1].as_slice().expect("scales are FP32");
        decode(&layout, parts[0].as_bytes(), scales, epsilon)
    }

    fn codes(&self) -> Vec<u8> {
        self.parts[Part::Codes as usize].iter().map(|&code| code as u8).collect()
    }
}
