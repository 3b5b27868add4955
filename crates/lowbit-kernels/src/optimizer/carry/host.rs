use burn::backend::Flex;
use burn_flex::FlexTensor;
use bytemuck::cast_slice_mut;
use rayon::prelude::*;

use super::CarryKernels;
use super::codec::{Motion, gap, moved, reach, steps};
use crate::host::{Floats, TASK, dense, row_length, slice_mut, vectorized};
use crate::optional::Optional;

impl CarryKernels for Flex {
    fn move_codes(
        words: FlexTensor,
        scales: FlexTensor,
        carry: FlexTensor,
        carry_scales: FlexTensor,
        drive: FlexTensor,
        _gate: Optional<Self>,
        k: Motion,
    ) -> (FlexTensor, FlexTensor, FlexTensor, FlexTensor) {
        let (columns, pitch) = (row_length(&drive), 4 * row_length(&words));
        let [mut words, mut scales, mut carry, mut carry_scales, drive] =
            [words, scales, carry, carry_scales, drive].map(dense);
        let drive = Floats::of(&drive);
        let rows = (
            cast_slice_mut(slice_mut::<i32>(&mut words)).par_chunks_mut(pitch),
            slice_mut::<f32>(&mut scales),
            cast_slice_mut(slice_mut::<u8>(&mut carry)).par_chunks_mut(pitch),
            slice_mut::<f32>(&mut carry_scales),
        );
        rows.into_par_iter().enumerate().with_min_len(TASK.div_ceil(columns)).for_each_init(
            || vec![0.0; columns],
            |values, (row, (codes, scale, carry, carry_scale))| {
                let (first, scales) = (row * columns, [*scale, *carry_scale]);
                drive.widen(first, values);
                [*scale, *carry_scale] = vectorized(
                    #[inline(always)]
                    || move_row(k, first, scales, codes, carry, values),
                );
            },
        );
        (words, scales, carry, carry_scales)
    }
}

/// `values` come in as the drive. Returns the new scales.
#[inline(always)]
fn move_row(
    k: Motion,
    first: usize,
    [scale, carry_scale]: [f32; 2],
    codes: &mut [i8],
    carry: &mut [i8],
    values: &mut [f32],
) -> [f32; 2] {
    let (scale, carry_scale, len) = (scale * k.keep, carry_scale * k.keep, values.len());
    let (codes, carry) = (&mut codes[..len], &mut carry[..len]);
    let (mut peak, mut widest) = (0, 0);
    for i in 0..len {
        let weight = f32::from(codes[i]) * scale;
        values[i] = gap(&k, weight, f32::from(carry[i]) * carry_scale, values[i]);
        (peak, widest) =
            (reach(weight, values[i]).max(peak), values[i].abs().to_bits().max(widest));
    }
    let steps = steps(scale, f32::from_bits(peak), f32::from_bits(widest));
    for i in 0..len {
        let (code, carried) = moved(&k, &steps, codes[i].into(), values[i], first + i);
        (codes[i], carry[i]) = (code as i8, carried as i8);
    }
    [steps.weight, steps.carry]
}
