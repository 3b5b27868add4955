//! Cuts a parameter's tensors into runs of whole blocks.

use burn::tensor::DType;

use crate::optimizer::layout::{Layout, scales_per_block};

/// The same run of elements in each of a parameter's tensors, as bytes. A tensor that the layout
/// lacks is empty.
pub struct Run<'a> {
    /// Where in the parameter the run starts.
    pub start: usize,
    pub len: usize,
    pub weight: &'a mut [u8],
    pub grad: &'a [u8],
    pub remainder: &'a mut [u8],
    /// The moments that there are, in order, as values or codes.
    pub moments: [&'a mut [u8]; 3],
    pub scales: &'a mut [f32],
}

/// How much of each of a run's tensors one block takes.
#[derive(Clone, Copy)]
pub struct BlockSizes {
    pub len: usize,
    weight: usize,
    grad: usize,
    remainder: usize,
    moment: usize,
    scales: usize,
}

impl BlockSizes {
    pub fn new(layout: &Layout, grad: DType) -> Self {
        let len = layout.block_size;
        Self {
            len,
            weight: len * layout.dtype.size(),
            grad: len * grad.size(),
            remainder: len * layout.remainder_bytes() / layout.padded_len(),
            moment: len * layout.state.bits() as usize / 8,
            scales: scales_per_block(layout.state, layout.moments),
        }
    }
}

impl<'a> Run<'a> {
    /// Splits off the next `blocks` blocks, or what is left.
    #[inline(always)]
    pub fn next(&mut self, blocks: usize, sizes: &BlockSizes) -> Option<Self> {
        #[inline(always)]
        fn take<'a, T>(slice: &mut &'a mut [T], count: usize) -> &'a mut [T] {
            slice.split_off_mut(..count.min(slice.len())).unwrap_or_default()
        }
        let (start, len) = (self.start, self.len.min(blocks * sizes.len));
        (self.start, self.len) = (start + len, self.len - len);
        let [first, second, third] = &mut self.moments;
        let moment = blocks * sizes.moment;
        (len > 0).then_some(Self {
            start,
            len,
            weight: take(&mut self.weight, blocks * sizes.weight),
            grad: self.grad.split_off(..self.grad.len().min(blocks * sizes.grad))?,
            remainder: take(&mut self.remainder, blocks * sizes.remainder),
            moments: [take(first, moment), take(second, moment), take(third, moment)],
            scales: take(&mut self.scales, blocks * sizes.scales),
        })
    }
}
