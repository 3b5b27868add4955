//! A tile's moments in the log-span formats.

use std::ops::Range;

use lowbit_spec::rules::{ConstFormula, Factors};

use super::codec::*;
use crate::host::cpu::Cpu;
use crate::host::math::lanes;
use crate::optimizer::host::tile::{Group, TILE, Tile, prefetch_next, prefetch_next_block};
use crate::optimizer::layout::{GROUP, Moment};

pub fn advance<R: ConstFormula>(cpu: impl Cpu, tile: Tile) {
    if tile.bits == 4 { advance_packed::<R>(cpu, tile) } else { advance_bytes::<R>(cpu, tile, 8) }
}

pub fn decode(moment: Moment, codes: &[u8], scales: &[f32], values: &mut [f32]) {
    let (bits, scale) = (moment.state.bits(), scales[0]);
    for (value, &code) in values.iter_mut().zip(codes) {
        let signed = i32::from((code << (8 - bits)) as i8 >> (8 - bits));
        *value = match moment.moments.second {
            _ if moment.is_second() => {
                decode_root(code.into(), scale, stride(scale, scales[1], bits))
            }
            true => decode_ratio(signed, scale),
            false => decode_companded(signed, scale, bits),
        };
    }
}

/// For codes of `bits` bits that have a byte each.
fn advance_bytes<R: ConstFormula>(cpu: impl Cpu, mut tile: Tile, bits: u32) {
    cpu.run(
        #[inline(always)]
        move || {
            if R::HAS_SECOND {
                // Each goes over the whole tile, so that it does not wait for a block's scales.
                apply_rule::<R>(&mut tile, bits);
                divide_and_measure::<R>(&mut tile, bits);
                encode::<R>(cpu, &mut tile, bits);
            } else {
                advance_companded::<R>(cpu, &mut tile, bits);
            }
        },
    );
}

/// For 4-bit codes. Of the two in a byte, the first is in the low half.
fn advance_packed<R: ConstFormula>(cpu: impl Cpu, tile: Tile) {
    let (packed, mut room) = (tile.stored, [[[0u8; 2]; TILE / 2]; 3]);
    for (at, (room, packed)) in room.iter_mut().zip(&packed).enumerate() {
        // Flipping the sign bit and subtracting it extends the sign.
        let sign = if at < R::SIGNED { 8 } else { 0 };
        for (pair, byte) in room.iter_mut().zip(&**packed) {
            *pair = [byte & 15, byte >> 4].map(|code| (code ^ sign).wrapping_sub(sign));
        }
    }
    let stored = room.each_mut().map(|pairs| pairs.as_flattened_mut());
    advance_bytes::<R>(cpu, Tile { stored, ..tile }, 4);
    for (room, packed) in room.iter().zip(packed) {
        for (&pair, byte) in room.iter().zip(packed) {
            let pair = u16::from_le_bytes(pair);
            *byte = (pair & 15 | pair >> 4 & 0xf0) as u8;
        }
    }
}

#[inline(always)]
fn flat<'a>(values: &'a mut [Group<f32>], groups: &Range<usize>) -> &'a mut [f32] {
    values[groups.clone()].as_flattened_mut()
}

#[inline(always)]
fn largest_magnitude(values: &[f32]) -> u32 {
    values.iter().fold(0, |largest, &x| magnitude(x).max(largest))
}

#[inline(always)]
fn store(codes: &mut [u8], index: usize, group: Group<u8>) {
    let stored = &mut codes.as_chunks_mut().0[index];
    prefetch_next(stored);
    *stored = group;
}

/// Leaves the numerators in `drive`, and the signed moments and the second's root in `new`.
#[inline(always)]
fn apply_rule<R: ConstFormula>(tile: &mut Tile, bits: u32) {
    let [firsts, slows, roots] = &mut tile.new;
    for (groups, scales) in tile.blocks.with(tile.scales, R::SIGNED + 2) {
        prefetch_next_block(tile.grad, &groups);
        // A moment that the rule lacks borrows the root's codes and scale, and is never used.
        let codes = |at: usize| &tile.stored[at.min(R::SIGNED)][groups.start * GROUP..];
        // A rule only ever multiplies an old moment by its decay rate, so that can take the unit.
        let (first_keep, slow_keep) = (tile.k.first_keep * scales[0], tile.k.slow_keep * scales[1]);
        let start = scales[R::SIGNED];
        apply_to_block::<R>(
            Factors { first_keep, slow_keep, ..tile.k },
            (start, stride(start, scales[R::SIGNED + 1], bits)),
            [codes(0), codes(1), codes(2)],
            flat(tile.drive, &groups),
            flat(firsts, &groups),
            flat(slows, &groups),
            flat(roots, &groups),
        );
    }
}

/// A function of its own, which tells the compiler that the slices do not overlap. The loop is too
/// long to take a whole group at a time without spills.
#[inline(always)]
fn apply_to_block<R: ConstFormula>(
    k: Factors,
    (start, stride): (f32, u32),
    codes: [&[u8]; 3],
    drive: &mut [f32],
    firsts: &mut [f32],
    slows: &mut [f32],
    roots: &mut [f32],
) {
    let len = drive.len();
    let (firsts, slows, roots) = (&mut firsts[..len], &mut slows[..len], &mut roots[..len]);
    let codes = [&codes[0][..len], &codes[1][..len], &codes[2][..len]];
    for i in 0..len {
        let root = decode_root(codes[2][i].into(), start, stride);
        let old = |code: u8| decode_ratio((code as i8).into(), 1.0) * (root + k.last_epsilon);
        let (numerator, first, slow, second) =
            R::FORMULA.apply(&k, drive[i], [old(codes[0][i]), old(codes[1][i]), root * root]);
        (drive[i], roots[i]) = (numerator, second.sqrt());
        if R::SIGNED > 0 && !R::FOLLOWS_FIRST {
            (firsts[i], slows[i]) = (first, slow);
        }
    }
}

/// Divides the numerators and the signed moments by the denominator, and finds the new scales.
#[inline(always)]
fn divide_and_measure<R: ConstFormula>(tile: &mut Tile, bits: u32) {
    let ([firsts, slows, roots], epsilon) = (&mut tile.new, tile.k.epsilon);
    for (groups, scales) in tile.blocks.with(tile.scales, R::SIGNED + 2) {
        let (roots, (units, span)) = (&*flat(roots, &groups), scales.split_at_mut(R::SIGNED));
        let (mut smallest, mut end, mut largest) = (0, 0, 0);
        for (x, &root) in flat(tile.drive, &groups).iter_mut().zip(roots) {
            *x /= root + epsilon;
            (smallest, end) = (smallness(root).max(smallest), root.to_bits().max(end));
            largest = magnitude(*x).max(largest);
        }
        let (start, end) = (span_start(smallest, end, epsilon), f32::from_bits(end));
        span.copy_from_slice(&[start, end]);
        if R::FOLLOWS_FIRST {
            units[0] = ratio_unit(largest, bits);
        } else if R::SIGNED > 0 {
            let firsts = flat(firsts, &groups);
            firsts.iter_mut().zip(roots).for_each(|(x, root)| *x /= root + epsilon);
            units[0] = ratio_unit(largest_magnitude(firsts), bits);
        }
        if R::SIGNED > 1 {
            let (slows, stride) = (flat(slows, &groups), stride(start, end, bits));
            let offsets = tile.offsets[0][groups].as_flattened();
            for ((x, &root), &offset) in slows.iter_mut().zip(roots).zip(offsets) {
                *x /= rounded_root(root, start, stride, offset) + epsilon;
            }
            units[1] = ratio_unit(largest_magnitude(slows), bits);
        }
    }
}

#[inline(always)]
fn encode<R: ConstFormula>(cpu: impl Cpu, tile: &mut Tile, bits: u32) {
    let [firsts, slows, roots] = &tile.new;
    let ratios = [if R::FOLLOWS_FIRST { &*tile.drive } else { firsts }, slows];
    for (groups, scales) in tile.blocks.with(tile.scales, R::SIGNED + 2) {
        prefetch_next_block(tile.weight, &groups);
        let (start, per_unit) = (scales[R::SIGNED], [per_unit(scales[0]), per_unit(scales[1])]);
        let per_stride = 1.0 / stride(start, scales[R::SIGNED + 1], bits) as f32;
        for index in groups {
            let (root, offset) = (roots[index], tile.offsets[0][index]);
            let codes = lanes(|i| encode_root(root[i], start, per_stride, offset[i]));
            store(tile.stored[R::SIGNED], index, cpu.pack_unsigned(&codes));
            for at in 0..R::SIGNED {
                let (ratio, offset) = (ratios[at][index], tile.offsets[at][index]);
                let codes = lanes(|i| encode_ratio(ratio[i], per_unit[at], offset[i]));
                store(tile.stored[at], index, cpu.pack_signed(&codes));
            }
        }
    }
}

/// For the rules whose one moment is signed.
#[inline(always)]
fn advance_companded<R: ConstFormula>(cpu: impl Cpu, tile: &mut Tile, bits: u32) {
    let ([codes, ..], [new, ..], k) = (&mut tile.stored, &mut tile.new, tile.k);
    for (groups, scales) in tile.blocks.with(tile.scales, 1) {
        prefetch_next_block(tile.grad, &groups);
        let unit = scales[0];
        for index in groups.clone() {
            let (codes, grad): (Group<u8>, _) = (codes.as_chunks().0[index], tile.drive[index]);
            let mut numerators = [0.0; GROUP];
            new[index] = lanes(|i| {
                let old = decode_companded((codes[i] as i8).into(), unit, bits);
                let first;
                (numerators[i], first, _, _) = R::FORMULA.apply(&k, grad[i], [old, 0.0, 0.0]);
                first
            });
            tile.drive[index] = numerators;
        }
        prefetch_next_block(tile.weight, &groups);
        scales[0] = companded_unit(largest_magnitude(flat(new, &groups)), bits);
        let per_unit = per_unit(scales[0]);
        for index in groups {
            let (first, offset) = (new[index], tile.offsets[0][index]);
            let group = lanes(|i| encode_companded(first[i], per_unit, offset[i], bits));
            store(codes, index, cpu.pack_signed(&group));
        }
    }
}
