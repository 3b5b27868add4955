//! The host's update. A tile goes through a few short loops over buffers in the L1 cache: one
//! long loop would wait on its own chain of square root and division.

mod run;
pub mod tile;
mod weights;

use std::array::from_fn;

use burn::tensor::DType;
use burn_flex::FlexTensor;
use bytemuck::cast_slice_mut;
use lowbit_spec::WeightFormat;
use lowbit_spec::rules::{ConstFormula, Specialized, descend};
use rayon::prelude::*;

use super::codec::stochastic::{self, PERIOD};
use super::codec::weight::{Resolution, noise};
use super::layout::{GROUP, Layout};
use super::{Member, Update, formats};
use crate::host::cpu::{self, Cpu, Kernel};
use crate::host::{Floats, FloatsMut, TASK, dense, slice_mut};
use run::{BlockSizes, Run};
use tile::{Blocks, Group, TILE, Tile};

const TABLE_LEN: usize = PERIOD + TILE;

/// What all the tasks of one update share.
#[repr(C, align(64))]
struct Plan {
    /// The rounding noise of most moments, of the slow one and of the weights, far enough past the period
    /// to hold a tile.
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
        let threshold = |index| stochastic::threshold(update.phase, index);
        Self {
            offsets: [
                from_fn(|index| stochastic::offset(threshold(index))),
                from_fn(|index| stochastic::offset(stochastic::unrelated(threshold(index)))),
            ],
            noise: from_fn(|index| noise(threshold(index), noise_bits)),
            update,
            grad_type,
            sizes: BlockSizes::new(&update.layout, grad_type),
        }
    }

    /// The rounding noise of a tile's moments and of its weights.
    #[inline(always)]
    fn noise_of(&self, tile: &Run) -> ([&[Group<f32>]; 2], &[Group<u32>]) {
        let start = tile.start % PERIOD;
        let span = start..start + tile.len;
        let offsets = self.offsets.each_ref().map(|table| table[span.clone()].as_chunks().0);
        (offsets, self.noise[span].as_chunks().0)
    }
}

struct Task<'a> {
    plan: &'a Plan,
    run: Run<'a>,
}

/// Longer than it needs to be. With buffers 4 KiB apart, the CPU would take a load from one for a
/// load of what it has just stored in another, and wait.
type Buffer = [Group<f32>; TILE / GROUP + 6];

#[repr(C, align(64))]
struct Buffers {
    /// The gradient, then the direction of the update, and last the new weights.
    drive: Buffer,
    /// The new moments.
    scratch: [Buffer; 3],
}

impl Kernel for Task<'_> {
    fn run(mut self, cpu: impl Cpu) {
        let mut buffers = Buffers { drive: [[0.0; _]; _], scratch: [[[0.0; _]; _]; _] };
        let sizes = &self.plan.sizes;
        while let Some(run) = self.run.next(TILE / sizes.len, sizes) {
            update_tile(cpu, self.plan, run, &mut buffers);
        }
    }
}

fn update_tile(cpu: impl Cpu, plan: &Plan, mut run: Run, buffers: &mut Buffers) {
    let (layout, k, groups) = (&plan.update.layout, plan.update.factors, run.len / GROUP);
    let drive = &mut buffers.drive[..groups];
    let (offsets, noise) = plan.noise_of(&run);

    weights::load(cpu, run.grad, plan.grad_type, drive, move |_, grad| grad * k.gradient);
    if k.l2 != 0.0 {
        weights::decode(cpu, layout, &run, drive, move |grad, weight| k.l2.mul_add(weight, grad));
    }
    // With no moment, the gradient is the direction.
    if layout.moments.count() > 0 {
        let tile = Tile {
            k,
            bits: layout.state.bits(),
            stored: run.moments.each_mut().map(|moment| &mut **moment),
            scales: run.scales,
            blocks: Blocks { groups, groups_per_block: layout.block_size / GROUP },
            offsets,
            drive,
            new: buffers.scratch.each_mut().map(|buffer| &mut buffer[..groups]),
            grad: run.grad,
            weight: run.weight,
        };
        plan.update.formula.specialize(Advance(cpu, layout, tile));
    }
    weights::decode(cpu, layout, &run, drive, move |direction, weight| {
        descend(&k, weight, direction)
    });
    weights::encode(cpu, layout, noise, drive, &mut run);
}

/// Turns a tile's gradient into the direction of its update, and stores the new moments.
struct Advance<'a, C>(C, &'a Layout, Tile<'a>);

impl<C: Cpu> Specialized for Advance<'_, C> {
    fn run<R: ConstFormula>(self) {
        formats::advance::<R>(self.1.state, self.0, self.2);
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

/// The bytes of whichever is there.
fn either<'a>(
    floats: &'a mut Option<FlexTensor>,
    codes: &'a mut Option<FlexTensor>,
) -> &'a mut [u8] {
    let floats = floats.as_mut().map(|floats| FloatsMut::of(floats).into_bytes());
    floats.or(codes.as_mut().map(slice_mut)).unwrap_or_default()
}

pub fn update(member: Member<FlexTensor>) -> Member<FlexTensor> {
    let mut member = member.map(dense);
    let [master, corrections, moments, codes, scales] = &mut member.parts;
    let layout = member.update.layout;
    let plane = layout.padded_len() / 8 * layout.state.bits() as usize;
    let mut planes = either(moments, codes).chunks_mut(plane);
    let mut whole = Run {
        start: 0,
        len: layout.padded_len(),
        weight: FloatsMut::of(&mut member.weight).into_bytes(),
        grad: Floats::of(&member.grad).bytes(),
        remainder: either(master, corrections),
        moments: from_fn(|_| planes.next().unwrap_or_default()),
        scales: scales.as_mut().map(slice_mut).unwrap_or_default(),
    };

    let plan = Plan::new(member.update, member.grad.dtype());
    let runs = std::iter::from_fn(|| whole.next(TASK / layout.block_size, &plan.sizes));
    runs.collect::<Vec<_>>().into_par_iter().for_each(|run| update_run(&plan, run));
    member
}
