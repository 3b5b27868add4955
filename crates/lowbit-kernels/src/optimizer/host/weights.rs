//! A tile's gradient and weights, between their stored types and FP32.

use burn::tensor::DType;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use lowbit_spec::WeightFormat;

use super::run::Run;
use super::tile::{Group, prefetch_next};
use crate::host::Float;
use crate::host::cpu::Cpu;
use crate::host::math::lanes;
use crate::optimizer::Layout;
use crate::optimizer::codec::weight::{Resolution, current, join, round, split};

#[inline(always)]
fn groups<T: Pod>(bytes: &[u8]) -> &[Group<T>] {
    cast_slice(bytes).as_chunks().0
}

#[inline(always)]
fn groups_mut<T: Pod>(bytes: &mut [u8]) -> &mut [Group<T>] {
    cast_slice_mut(bytes).as_chunks_mut().0
}

/// Replaces each value of `out` with `merge` of it and the matching value in `bytes`.
pub fn load(
    cpu: impl Cpu,
    bytes: &[u8],
    dtype: DType,
    out: &mut [Group<f32>],
    merge: impl Fn(f32, f32) -> f32 + Copy,
) {
    fn load<T: Float>(
        cpu: impl Cpu,
        bytes: &[u8],
        out: &mut [Group<f32>],
        merge: impl Fn(f32, f32) -> f32 + Copy,
    ) {
        cpu.run(
            #[inline(always)]
            move || {
                for (out, group) in out.iter_mut().zip(groups(bytes)) {
                    let (old, new) = (*out, T::widen(cpu, group));
                    *out = lanes(|i| merge(old[i], new[i]));
                }
            },
        );
    }
    match dtype {
        DType::F16 => load::<f16>(cpu, bytes, out, merge),
        DType::BF16 => load::<bf16>(cpu, bytes, out, merge),
        _ => load::<f32>(cpu, bytes, out, merge),
    }
}

/// As [`load`] does, with the weights as precise as their format holds them.
pub fn decode(
    cpu: impl Cpu,
    layout: &Layout,
    tile: &Run,
    out: &mut [Group<f32>],
    merge: impl Fn(f32, f32) -> f32 + Copy,
) {
    match (layout.dtype, layout.weights) {
        (DType::F32, _) | (_, WeightFormat::Stochastic) => {
            load(cpu, tile.weight, layout.dtype, out, merge);
        }
        (DType::F16, format) => decode_with_remainder::<f16>(cpu, format, tile, out, merge),
        (_, format) => decode_with_remainder::<bf16>(cpu, format, tile, out, merge),
    }
}

fn decode_with_remainder<T: Float>(
    cpu: impl Cpu,
    format: WeightFormat,
    tile: &Run,
    out: &mut [Group<f32>],
    merge: impl Fn(f32, f32) -> f32 + Copy,
) {
    cpu.run(
        #[inline(always)]
        move || {
            let Resolution { dropped, smallest_normal } = const { Resolution::of(T::DTYPE) };
            let weights = out.iter_mut().zip(groups(tile.weight));
            if format == WeightFormat::Master {
                for ((out, weight), &master) in weights.zip(groups::<f32>(tile.remainder)) {
                    let (old, weight) = (*out, T::widen(cpu, weight));
                    *out = lanes(|i| {
                        merge(old[i], current(weight[i], master[i], dropped, smallest_normal))
                    });
                }
            } else {
                for ((out, weight), &corrections) in weights.zip(groups::<i8>(tile.remainder)) {
                    let (old, weight) = (*out, T::widen(cpu, weight));
                    *out =
                        lanes(|i| merge(old[i], join(weight[i], corrections[i].into(), dropped)));
                }
            }
        },
    );
}

/// Stores `values` as the tile's weights.
pub fn encode(
    cpu: impl Cpu,
    layout: &Layout,
    noise: &[Group<u32>],
    values: &[Group<f32>],
    tile: &mut Run,
) {
    match layout.dtype {
        DType::F16 => cpu.run(
            #[inline(always)]
            || store::<f16>(cpu, layout.weights, noise, values, tile),
        ),
        DType::BF16 => cpu.run(
            #[inline(always)]
            || store::<bf16>(cpu, layout.weights, noise, values, tile),
        ),
        _ => tile.weight.copy_from_slice(cast_slice(values)),
    }
}

#[inline(always)]
fn store<T: Float>(
    cpu: impl Cpu,
    format: WeightFormat,
    noise: &[Group<u32>],
    values: &[Group<f32>],
    tile: &mut Run,
) {
    let Resolution { dropped, smallest_normal } = const { Resolution::of(T::DTYPE) };
    let weights = groups_mut(tile.weight).iter_mut().zip(values).zip(noise);
    match format {
        WeightFormat::Master => {
            weights.for_each(|((weight, x), _)| *weight = T::narrow(cpu, x));
            tile.remainder.copy_from_slice(cast_slice(values));
        }
        WeightFormat::Corrected => {
            for (((weight, x), noise), bytes) in weights.zip(groups_mut(tile.remainder)) {
                prefetch_next(bytes);
                let mut corrections = [0; _];
                let rounded = lanes(|i| {
                    let rounded;
                    (rounded, corrections[i]) = split(x[i], noise[i], dropped, smallest_normal);
                    rounded
                });
                (*weight, *bytes) = (T::narrow(cpu, &rounded), cpu.pack_signed(&corrections));
            }
        }
        _ => {
            for ((weight, x), noise) in weights {
                *weight = T::narrow(cpu, &lanes(|i| round(x[i], noise[i], dropped)));
            }
        }
    }
}
