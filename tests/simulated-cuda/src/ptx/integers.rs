//! Arithmetic and logic on integers and predicates.

use std::cmp::Ordering;

use super::decode::Decoder;
use super::warp::{Action, UNDEFINED};
use crate::number::Integer;

pub fn decode(name: &str, it: &mut Decoder) -> Option<Action> {
    if let Some(kind) = it.take(|word| word.strip_suffix("x2").and_then(super::decode::integer)) {
        return pairs(name, kind, it);
    }
    let kind = it.integer()?;
    let Integer { bits, signed } = kind;
    let unsigned = Integer { bits, signed: false };
    let (cut, value) = (move |a| unsigned.extend(a), move |a| kind.value(a));
    // Counts of bits are 32-bit operands, whatever the type.
    let count = move |b: u64| (b as u32).min(bits);
    match name {
        "add" => it.compute(move |[a, b]| cut(a.wrapping_add(b))),
        "sub" => it.compute(move |[a, b]| cut(a.wrapping_sub(b))),
        "neg" => it.compute(move |[a]| cut(a.wrapping_neg())),
        "abs" => it.compute(move |[a]| cut(value(a).unsigned_abs() as u64)),
        "mul" | "mad" => {
            let (shift, bits) = match it.one_of(&["lo", "hi", "wide"])? {
                "lo" => (0, bits),
                "hi" => (bits, bits),
                _ => (0, 2 * bits),
            };
            let result = Integer { bits, signed: false };
            let product = move |a, b| (value(a).wrapping_mul(value(b)) >> shift) as u64;
            match name {
                "mul" => it.compute(move |[a, b]| result.extend(product(a, b))),
                _ => it.compute(move |[a, b, c]| result.extend(product(a, b).wrapping_add(c))),
            }
        }
        "div" | "rem" => {
            let operation = if name == "div" { i128::checked_div } else { i128::checked_rem };
            it.compute(move |[a, b]| {
                cut(operation(value(a), value(b)).map_or(UNDEFINED, |it| it as u64))
            })
        }
        "min" | "max" => {
            let (is_min, least) = (name == "min", if it.flag("relu") { 0 } else { i128::MIN });
            it.compute(move |[a, b]| {
                cut(value(if (value(a) < value(b)) == is_min { a } else { b }).max(least) as u64)
            })
        }
        "setp" => {
            let holds = comparison(it.one_of(&["eq", "ne", "lt", "le", "gt", "ge"])?)?;
            it.compute(move |[a, b]| holds(value(a).cmp(&value(b))).into())
        }
        "and" => it.compute(move |[a, b]| cut(a & b)),
        "or" => it.compute(move |[a, b]| cut(a | b)),
        "xor" => it.compute(move |[a, b]| cut(a ^ b)),
        "not" => it.compute(move |[a]| cut(!a)),
        "shl" => it.compute(move |[a, b]| cut(a.unbounded_shl(count(b)))),
        "shr" => it.compute(move |[a, b]| cut((value(a) >> count(b)) as u64)),
        "popc" => it.compute(move |[a]| cut(a).count_ones().into()),
        "clz" => it.compute(move |[a]| (cut(a).leading_zeros() + bits - 64).into()),
        "shf" => {
            let (is_left, wraps) =
                (it.one_of(&["l", "r"])? == "l", it.one_of(&["wrap", "clamp"])? == "wrap");
            it.compute(move |[a, b, c]| {
                let (both, by) = (b << 32 | cut(a), if wraps { c as u32 % 32 } else { count(c) });
                cut(if is_left { both << by >> 32 } else { both >> by })
            })
        }
        "bfe" => it.compute(move |[a, start, len]| match count(len & 255) {
            0 => 0,
            bits => cut(Integer { bits, signed }.extend((value(a) >> count(start & 255)) as u64)),
        }),
        "bfi" => it.compute(move |[field, base, start, len]| {
            let mask = ((1u128 << count(len & 255)) - 1) << count(start & 255);
            cut((u128::from(field) << count(start & 255) & mask) as u64 | base & !mask as u64)
        }),
        "prmt" => it.compute(move |[a, b, selectors]| {
            let bytes = (b << 32 | cut(a)).to_le_bytes();
            let pick = |place: u32| {
                let selector = selectors >> (4 * place);
                let byte = bytes[selector as usize & 7];
                if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
            };
            u32::from_le_bytes([0, 1, 2, 3].map(pick)).into()
        }),
        "dp4a" => {
            let [left, right] =
                [signed, it.integer()?.signed].map(|signed| Integer { bits: 8, signed });
            it.compute(move |[a, b, c]| {
                let terms = [0, 8, 16, 24].map(|by| left.value(a >> by) * right.value(b >> by));
                cut(c.wrapping_add(terms.iter().sum::<i128>() as u64))
            })
        }
        _ => None,
    }
}

/// Hopper's operations on two 16-bit halves.
fn pairs(name: &str, kind: Integer, it: &mut Decoder) -> Option<Action> {
    let operation: fn(i128, i128) -> i128 = match name {
        "add" => |a, b| a + b,
        "min" => i128::min,
        "max" => i128::max,
        _ => return None,
    };
    let half = move |a, b| operation(kind.value(a), kind.value(b)) as u64 & 0xffff;
    it.compute(move |[a, b]| half(a >> 16, b >> 16) << 16 | half(a, b))
}

/// Which orders of two numbers satisfy the comparison called `name`.
pub fn comparison(name: &str) -> Option<impl Fn(Ordering) -> bool + Copy + use<>> {
    let orders = match name {
        "lt" => 0b001,
        "eq" => 0b010,
        "le" => 0b011,
        "gt" => 0b100,
        "ne" => 0b101,
        "ge" => 0b110,
        "num" => 0b111,
        "nan" => 0b000,
        _ => return None,
    };
    Some(move |order| orders >> (order as i32 + 1) & 1 == 1)
}
