//! `ldmatrix` and `mma`, by the ISA's sections on matrix fragments.

use std::array::from_fn;

use super::access::{Pointer, Space};
use super::decode::{Decoder, Register};
use super::warp::{Action, Warp};
use crate::card::WARP;
use crate::number::{Float, Integer};

pub fn decode(name: &str, it: &mut Decoder) -> Option<Action> {
    (it.flag("sync") && it.flag("aligned")).then_some(())?;
    if name == "mma" { multiply(it) } else { load(it) }
}

fn load(it: &mut Decoder) -> Option<Action> {
    (it.flag("m8n8") && it.flag("b16")).then_some(())?;
    it.flag("shared");
    let (targets, is_transposed) = (it.registers(0)?, it.flag("trans"));
    it.one_of(&[&format!("x{}", targets.len())])?;
    let pointer = Pointer { space: Some(Space::Shared), address: it.address(1)?, len: 16 };
    Some(Action::Aligned(Box::new(move |warp, spaces, _| {
        let mut matrices = [[0; WARP]; 4];
        for (matrix, values) in matrices.iter_mut().enumerate().take(targets.len()) {
            for row in 0..8 {
                // Eight lanes in turn name the rows of a matrix.
                let (_, start) = pointer.resolve(warp, 8 * matrix + row)?;
                for column in 0..8 {
                    let (major, minor) = if is_transposed { (column, row) } else { (row, column) };
                    let lane = 4 * major + minor / 2;
                    let bytes =
                        spaces.shared.read(warp.first_thread + lane, start + 2 * column, 2)?;
                    values[lane] |=
                        u64::from(u16::from_le_bytes([bytes[0], bytes[1]])) << (minor % 2 * 16);
                }
            }
        }
        targets.iter().zip(matrices).for_each(|(&target, values)| warp.registers[target] = values);
        Ok(())
    })))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    Half(Float),
    Byte,
}

impl Element {
    fn per_register(self) -> usize {
        if self == Self::Byte { 4 } else { 2 }
    }

    fn value(self, register: u64, place: usize) -> f64 {
        match self {
            Self::Half(float) => float.widen(register >> (16 * place)),
            Self::Byte => f64::from((register >> (8 * place)) as i8),
        }
    }
}

/// The rows of A, or the columns of B, each as long as the sum. A lane's group chooses the line, and
/// its place in the group the terms. The registers go through `bands` of eight lines first.
pub fn lines(
    warp: &Warp,
    fragment: &[Register],
    bands: usize,
    element: Element,
) -> [[f64; 32]; 16] {
    let (mut lines, count) = ([[0.0; 32]; 16], element.per_register());
    for (index, &register) in fragment.iter().enumerate() {
        for (lane, &bits) in warp.registers[register].iter().enumerate() {
            let (line, first) =
                (lane / 4 + index % bands * 8, (lane % 4 + index / bands * 4) * count);
            (0..count).for_each(|place| lines[line][first + place] = element.value(bits, place));
        }
    }
    lines
}

fn multiply(it: &mut Decoder) -> Option<Action> {
    let mut next = || it.take(Some);
    let words: [&str; 7] = [next()?, next()?, next()?, next()?, next()?, next()?, next()?];
    let (element, bands, depth) = match words {
        [shape, "row", "col", "f32", a @ ("f16" | "bf16"), b, "f32"] if a == b => {
            let depth = [("m16n8k8", 8), ("m16n8k16", 16)].into_iter().find(|it| it.0 == shape)?.1;
            (Element::Half(if a == "f16" { Float::F16 } else { Float::Bf16 }), 2, depth)
        }
        ["m8n8k16", "row", "col", "s32", "s8", "s8", "s32"] => (Element::Byte, 1, 16),
        ["m16n8k32", "row", "col", "s32", "s8", "s8", "s32"] => (Element::Byte, 2, 32),
        _ => return None,
    };
    let [d, a, b, c] = [it.registers(0)?, it.registers(1)?, it.registers(2)?, it.registers(3)?];
    let steps = depth / (4 * element.per_register());
    ([&d, &a, &b, &c].map(Vec::len) == [2 * bands, steps * bands, steps, 2 * bands])
        .then_some(())?;
    Some(Action::Aligned(Box::new(move |warp, _, _| {
        let (rows, columns) = (lines(warp, &a, bands, element), lines(warp, &b, 1, element));
        let sums = c.iter().enumerate().map(|(index, &addend)| {
            from_fn(|lane| {
                let row = &rows[lane / 4 + index / 2 * 8][..depth];
                let column = &columns[lane % 4 * 2 + index % 2];
                let sum: f64 = row.iter().zip(column).map(|(a, b)| a * b).sum();
                let addend = warp.registers[addend][lane];
                match element {
                    Element::Half(_) => Float::F32.nearest(sum + Float::F32.widen(addend)),
                    Element::Byte => Integer::WORD.extend(addend.wrapping_add_signed(sum as i64)),
                }
            })
        });
        for (&target, sums) in d.iter().zip(sums.collect::<Vec<_>>()) {
            warp.registers[target] = sums;
        }
        Ok(())
    })))
}
