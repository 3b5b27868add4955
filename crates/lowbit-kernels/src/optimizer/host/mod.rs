//! The host's update. A strip goes through a few short loops over buffers in the L1 cache: one
//! long loop would wait on its own chain of square root and division.

mod group;
mod log_span;
mod moments;
mod strip;
mod weights;

use std::array::from_fn;

use burn::backend::Flex;
use burn::tensor::DType;
use burn_flex::FlexTensor;
use bytemuck::cast_slice_mut;
use rayon::prelude::*;

use super::codec::dither::{self, PERIOD};
use super::codec::weight::{Resolution, noise};
use super::layout::Layout;
use super::{OptimizerKernels, Remainder, Stored, Update, WeightFormat};
use crate::host::cpu::{self, Cpu, Kernel};
use crate::host::{Floats, FloatsMut, TASK, dense, slice_mut};
use group::Group;

/// The same run of elements in each of a parameter's tensors, as bytes. A tensor that the layout
/// lacks is empty.
struct Run<'a> {
    /// Where in the parameter the run starts.
    start: usize,
    len: usize,
    weight: &'a mut [u8],
    grad: &'a [u8],
    remainder: &'a mut [u8],
    /// The moments that there are, in order, as values or codes.
    moments: [&'a mut [u8]; 3],
    scales: &'a mut [f32],
}

/// How much of each of a run's tensors one block takes.
#[derive(Clone, Copy)]
struct BlockSizes {
    len: usize,
    weight: usize,
    grad: usize,
    remainder: usize,
    moment: usize,
    scales: usize,
}

impl BlockSizes {
    fn new(layout: &Layout, grad: DType) -> Self {
        let len = layout.block_size;
        Self {
            len,
            weight: len * layout.dtype.size(),
            grad: len * grad.size(),
            remainder: len * layout.remainder_bytes() / layout.padded_len(),
            moment: len * layout.state.bits() as usize / 8,
            scales: layout.state.scales_per_block(layout.moments),
        }
    }
}

impl<'a> Run<'a> {
    /// Splits off the next `blocks` blocks, or what is left.
    #[inline(always)]
    fn next(&mut self, blocks: usize, sizes: &BlockSizes) -> Option<Self> {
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

const TABLE_LEN: usize = PERIOD + strip::STRIP;

/// What all the tasks of one update share.
#[repr(C, align(64))]
struct Plan {
    /// The dither of most moments, of the slow one and of the weights, far enough past the period
    /// to hold a strip.
    offsets: [[f32; TABLE_LEN]; 2],
    noise: [u32; TABLE_LEN],
    update: Update,
    grad_type: DType,
    sizes: BlockSizes,
}

impl Plan {
    fn new(update: Update, grad_type: DType) -> Self {
        let Layout { dtype, weights, .. } = update.layout;
        let kept = if weights == WeightFormat::Corrected { 8 } else { 0 };
        let noise_bits = Resolution::of(dtype).dropped - kept;
        let threshold = |index| dither::threshold(update.phase, index);
        Self {
            offsets: [
                from_fn(|index| dither::offset(threshold(index))),
                from_fn(|index| dither::offset(dither::unrelated(threshold(index)))),
            ],
            noise: from_fn(|index| noise(threshold(index), noise_bits)),
            update,
            grad_type,
            sizes: BlockSizes::new(&update.layout, grad_type),
        }
    }

    /// The dither of a strip's moments and of its weights.
    #[inline(always)]
    fn dither(&self, strip: &Run) -> ([&[Group<f32>]; 2], &[Group<u32>]) {
        let start = strip.start % PERIOD;
        let span = start..start + strip.len;
        let offsets = self.offsets.each_ref().map(|table| table[span.clone()].as_chunks().0);
        (offsets, self.noise[span].as_chunks().0)
    }
}

struct Task<'a> {
    plan: &'a Plan,
    run: Run<'a>,
}

impl Kernel for Task<'_> {
    fn run(mut self, cpu: impl Cpu) {
        let (mut buffers, sizes) = (strip::Buffers::new(), &self.plan.sizes);
        while let Some(strip) = self.run.next(strip::STRIP / sizes.len, sizes) {
            strip::update(cpu, self.plan, strip, &mut buffers);
        }
    }
}

/// The state is padded to whole groups, but the weight and the gradient are not. So the last run
/// may have to work on padded copies of those.
fn update_run(plan: &Plan, run: Run) {
    let size = plan.update.layout.dtype.size();
    if run.weight.len() == run.len * size {
        return cpu::dispatch(Task { plan, run });
    }
    let padded = |bytes: &[u8]| {
        let mut words = vec![0u32; run.len];
        cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        words
    };
    let (mut weight, mut grad) = (padded(run.weight), padded(run.grad));
    let copy = Run {
        weight: &mut cast_slice_mut(&mut weight)[..run.len * size],
        grad: &cast_slice_mut(&mut grad)[..run.len * plan.grad_type.size()],
        ..run
    };
    cpu::dispatch(Task { plan, run: copy });
    let len = run.weight.len();
    run.weight.copy_from_slice(&cast_slice_mut(&mut weight)[..len]);
}

impl OptimizerKernels for Flex {
    fn update_parameter(
        weight: FlexTensor,
        remainder: Remainder<Self>,
        moments: Stored<Self>,
        grad: FlexTensor,
        gate: super::Factor<Self>,
        update: Update,
    ) -> (FlexTensor, Remainder<Self>, Stored<Self>) {
        assert!(matches!(gate, super::Factor::One), "no gate is made on the host");
        let (mut weight, grad) = (dense(weight), dense(grad));
        let (mut remainder, mut moments) = (remainder.map(dense), moments.map(dense));
        let (planes, scales): (&mut [u8], &mut [f32]) = match &mut moments {
            Stored::None => Default::default(),
            Stored::Float { moments } => (FloatsMut::of(moments).into_bytes(), &mut []),
            Stored::Coded { codes, scales } => (slice_mut(codes), slice_mut(scales)),
        };
        let layout = update.layout;
        let mut planes = planes.chunks_mut(layout.padded_len() / 8 * layout.state.bits() as usize);
        let mut whole = Run {
            start: 0,
            len: layout.padded_len(),
            weight: FloatsMut::of(&mut weight).into_bytes(),
            grad: Floats::of(&grad).bytes(),
            remainder: match &mut remainder {
                Remainder::None => &mut [],
                Remainder::Master { master } => FloatsMut::of(master).into_bytes(),
                Remainder::Corrections { corrections } => slice_mut(corrections),
            },
            moments: from_fn(|_| planes.next().unwrap_or_default()),
            scales,
        };
        let plan = Plan::new(update, grad.dtype());
        let runs = std::iter::from_fn(|| whole.next(TASK / layout.block_size, &plan.sizes));
        runs.collect::<Vec<_>>().into_par_iter().for_each(|run| update_run(&plan, run));
        (weight, remainder, moments)
    }
}
