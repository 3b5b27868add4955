use burn::backend::Flex;
use burn_flex::FlexTensor;

use super::{ExcerptKernels, Picks};
use crate::host::{Floats, slice_mut};

/// Calls `fill(place, values)` for each stretch of picked elements that are neighbours in the
/// storage of `x`.
fn pick(
    mut buffer: FlexTensor,
    x: &FlexTensor,
    picks: Picks,
    at: usize,
    fill: impl Fn(usize, &mut [f32]),
) -> FlexTensor {
    let layout = x.layout();
    let place = |mut index: usize| {
        let mut place = layout.start_offset() as isize;
        for (size, stride) in layout.shape().iter().zip(layout.strides()).rev() {
            place += (index % size) as isize * stride;
            index /= size;
        }
        place as usize
    };
    let stretch = if x.is_contiguous() { picks.run } else { 1 };
    let runs = slice_mut::<f32>(&mut buffer)[at..][..picks.len()].chunks_mut(picks.run);
    for (index, run) in runs.enumerate() {
        let block = (picks.first + index % picks.count * picks.stride) % picks.blocks;
        let start = index / picks.count * picks.pitch + block * picks.run;
        for (offset, values) in run.chunks_mut(stretch).enumerate() {
            fill(place(start + offset), values);
        }
    }
    buffer
}

impl ExcerptKernels for Flex {
    fn pick_floats(buffer: FlexTensor, x: FlexTensor, picks: Picks, at: usize) -> FlexTensor {
        pick(buffer, &x, picks, at, |place, values| Floats::storage(&x).widen(place, values))
    }

    fn pick_bytes(buffer: FlexTensor, x: FlexTensor, picks: Picks, at: usize) -> FlexTensor {
        pick(buffer, &x, picks, at, |place, values| {
            let bytes = &x.bytes()[place..];
            values.iter_mut().zip(bytes).for_each(|(value, &byte)| *value = byte.into());
        })
    }
}
