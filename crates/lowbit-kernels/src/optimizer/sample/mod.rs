//! Some whole blocks of a parameter on the host, where an update can be tried on them and what it
//! loses to rounding measured.

mod by_rows;
mod matrix;
mod moments;
mod range;
mod rounding;

use burn::tensor::Tensor;

use super::layout::Part;
use super::{Layout, ParameterState};
use crate::RandomKey;
use crate::autodiff::raw;
use crate::excerpt::{self, Excerpt, Picks};
use by_rows::ByRows;
pub use range::Fp16Range;
pub use rounding::Rounding;

/// Takes a [`Sample`] of each of many parameters, for one read of their device.
#[derive(Debug, Default)]
pub struct Sampler {
    requests: Vec<Request>,
    /// For each sample in turn: its weight, its gradient, the parts of its state, and what goes by rows.
    excerpts: Vec<Excerpt>,
}

#[derive(Debug)]
struct Request {
    /// Of the sample.
    layout: Layout,
    /// Of its parameter.
    whole: Layout,
    columns: usize,
    picks: Picks,
}

/// The same blocks of a weight, its gradient and its state, as if they were a whole parameter.
#[derive(Clone, Debug)]
pub struct Sample {
    layout: Layout,
    /// Those of the whole parameter.
    columns: usize,
    weight: Vec<f32>,
    grad: Vec<f32>,
    /// Bytes are widened too. A part that the layout lacks is empty.
    parts: [Vec<f32>; Part::ALL.len()],
    /// Set if its parameter is factored or INT8.
    by_rows: Option<ByRows>,
}

impl Sampler {
    /// Asks for about `len` elements of a parameter, or all of a smaller one. The blocks are spread
    /// evenly, from a start that `key` picks.
    ///
    /// # Panics
    /// If the weight or the gradient does not fit the state's layout.
    pub fn push<const D: usize>(
        &mut self,
        weight: Tensor<D>,
        grad: Tensor<D>,
        state: &ParameterState,
        len: usize,
        key: RandomKey,
    ) {
        let whole = *state.layout();
        assert_eq!(weight.shape(), grad.shape(), "a gradient has its weight's shape");
        assert_eq!(weight.shape().num_elements(), whole.len, "state fits its weight");
        let (blocks, count) = (whole.len / whole.block_size, len.div_ceil(whole.block_size).max(1));
        let (layout, blocks, count) = match count < blocks {
            true => (Layout { len: count * whole.block_size, ..whole }, blocks, count),
            false => (whole, 1, 1),
        };
        let (first, stride) = ((key.bits(0) % blocks as u64) as usize, stride(blocks, count));
        let picks = |planes: usize, of_whole: usize, of_sample: usize| {
            let (pitch, run) = (of_whole / planes, of_sample / planes / count);
            Picks { planes, pitch, blocks, run, count, first, stride }
        };

        let columns = whole.len / grad.dims()[0];
        for tensor in [weight, grad] {
            let (device, picks) = (tensor.device().inner(), picks(1, whole.len, layout.len));
            self.excerpts.push(Excerpt { tensor: raw(tensor), device, picks });
        }
        for ((part, len), (_, tensor)) in layout.parts().zip(state.tensors()) {
            let has_planes = matches!(part, Part::Moments | Part::Codes);
            let planes = if has_planes { layout.moments.count() } else { 1 };
            let (device, picks) = (tensor.device(), picks(planes, whole.len_of(part), len));
            self.excerpts.push(Excerpt { tensor: tensor.clone().into_raw(), device, picks });
        }
        self.requests.push(Request {
            layout,
            whole,
            columns,
            picks: picks(1, whole.len, layout.len),
        });
    }

    /// The samples, in their order. Nothing refers to the parameters' tensors afterwards.
    ///
    /// # Errors
    /// The device's message, if it fails.
    pub fn read(self) -> Result<Vec<Sample>, String> {
        let mut values = excerpt::read(&self.excerpts)?.into_iter();
        let mut next = || values.next().expect("each excerpt is read");
        let sample = |Request { layout, whole, columns, picks }| Sample {
            layout,
            columns,
            weight: next(),
            grad: next(),
            parts: layout.map_parts(|_, _| next()).map(Option::unwrap_or_default),
            by_rows: whole.is_by_rows().then(|| ByRows::new(whole, picks, &mut next)),
        };
        Ok(self.requests.into_iter().map(sample).collect())
    }
}

/// A stride that shares no factor with the number of blocks: it never meets a block twice, and does
/// not keep to the same columns of a matrix.
fn stride(blocks: usize, count: usize) -> usize {
    fn common_factor(a: usize, b: usize) -> usize {
        if b == 0 { a } else { common_factor(b, a % b) }
    }
    let mut strides = blocks / count..=blocks + 1;
    strides.find(|&stride| common_factor(stride, blocks) == 1).expect("the last one is coprime")
}
