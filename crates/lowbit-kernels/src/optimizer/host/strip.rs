//! The update of one strip: a few blocks, whose FP32 values fit in the L1 cache.

use std::ops::Range;

use super::group::Group;
use super::{Plan, Run, moments, weights};
use crate::host::cpu::Cpu;
use crate::host::{CACHE_LINE, prefetch};
use crate::optimizer::layout::{BLOCK_SIZES, GROUP};
use crate::optimizer::rule::descend;

/// The length of a strip: a whole number of blocks of any size.
pub const STRIP: usize = *BLOCK_SIZES.end();

/// Longer than it needs to be. With buffers 4 KiB apart, the CPU would take a load from one for a
/// load of what it has just stored in another, and wait.
pub type Buffer = [Group<f32>; STRIP / GROUP + 6];

#[repr(C, align(64))]
pub struct Buffers {
    /// The gradient, then the direction of the update, and last the new weights.
    drive: Buffer,
    /// The new moments.
    scratch: [Buffer; 3],
}

impl Buffers {
    pub fn new() -> Self {
        Self { drive: [[0.0; _]; _], scratch: [[[0.0; _]; _]; _] }
    }
}

/// Asks for what stands in the place of `group` in the next strip. Each loop reads one tensor in a
/// burst, which defeats the CPU's own prefetching.
#[inline(always)]
pub fn prefetch_next<T>(group: &T) {
    let next = std::ptr::from_ref(group).wrapping_add(STRIP / GROUP).cast::<u8>();
    (0..size_of::<T>()).step_by(CACHE_LINE).for_each(|line| prefetch(next.wrapping_add(line)));
}

/// The same for some `groups` of a whole strip, given as bytes.
#[inline(always)]
pub fn prefetch_next_block(strip: &[u8], groups: &Range<usize>) {
    let size = strip.len() / (STRIP / GROUP);
    let next = strip.as_ptr_range().end.wrapping_add(groups.start * size);
    for lines in 0..groups.len() * size / (4 * CACHE_LINE) {
        (0..4).for_each(|line| prefetch(next.wrapping_add((4 * lines + line) * CACHE_LINE)));
    }
}

pub fn update(cpu: impl Cpu, plan: &Plan, mut strip: Run, buffers: &mut Buffers) {
    let (layout, k) = (&plan.update.layout, plan.update.factors);
    let drive = &mut buffers.drive[..strip.len / GROUP];
    let (offsets, noise) = plan.dither(&strip);

    weights::load(cpu, strip.grad, plan.grad_type, drive, move |_, grad| grad * k.gradient);
    if k.l2 != 0.0 {
        weights::decode(cpu, layout, &strip, drive, move |grad, weight| k.l2.mul_add(weight, grad));
    }
    moments::advance(cpu, &plan.update, offsets, &mut strip, drive, &mut buffers.scratch);
    weights::decode(cpu, layout, &strip, drive, move |direction, weight| {
        descend(&k, weight, direction)
    });
    weights::encode(cpu, layout, noise, drive, &mut strip);
}
