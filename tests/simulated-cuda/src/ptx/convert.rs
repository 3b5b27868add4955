//! Moves, selections and conversions.

use std::array::from_fn;

use super::access::Space;
use super::decode::{Decoder, floats, integer};
use super::warp::Action;
use crate::number::{Float, Integer, Rounding, sum_to_odd};

pub fn decode(name: &str, it: &mut Decoder) -> Option<Action> {
    match name {
        "cvt" => convert(it),
        "cvta" => {
            it.flag("to");
            it.take(Space::named).zip(it.integer())?;
            it.compute(|[address]| address)
        }
        "selp" => it.bits().and_then(|_| it.compute(|[a, b, c]| if c & 1 == 1 { a } else { b })),
        _ => {
            let (bits, targets, sources) = (it.bits()?.bits, it.registers(0)?, it.registers(1)?);
            let part = |count: usize| Integer { bits: bits / count as u32, signed: false };
            let (from, to) = (part(sources.len()), part(targets.len()));
            Some(Action::Plain(Box::new(move |warp, _, active| {
                let whole = match sources[..] {
                    [source] => warp.registers[source],
                    _ => from_fn(|lane| {
                        let parts = sources.iter().map(|&it| from.extend(warp.registers[it][lane]));
                        parts.zip(0..).map(|(value, place)| value << (place * from.bits)).sum()
                    }),
                };
                for (&target, place) in targets.iter().zip(0..) {
                    warp.set(target, active, &whole.map(|it| to.extend(it >> (place * to.bits))));
                }
                Ok(())
            })))
        }
    }
}

#[derive(Clone, Copy)]
enum Type {
    Integer(Integer),
    Floats((Float, u32)),
}

fn to_whole(value: f64, rounding: Rounding) -> f64 {
    match rounding {
        Rounding::Nearest => value.round_ties_even(),
        Rounding::Zero => value.trunc(),
        Rounding::Down => value.floor(),
        Rounding::Up => value.ceil(),
    }
}

fn convert(it: &mut Decoder) -> Option<Action> {
    let (whole, rounding) = (it.rounding("i"), it.rounding("").unwrap_or(Rounding::Nearest));
    let mut next = || it.take(|it| integer(it).map(Type::Integer).or(floats(it).map(Type::Floats)));
    match (next()?, next()?) {
        (Type::Integer(to), Type::Integer(from)) => {
            it.compute(move |[a]| to.extend(from.extend(a)))
        }
        (Type::Integer(to), Type::Floats((from, 1))) => {
            let (whole, to_64_bits) = (whole?, to.bits == 64 || from == Float::F64);
            it.compute(move |[a]| match to_whole(from.widen(a), whole) {
                value if value.is_nan() && to_64_bits => to.extend(1 << (to.bits - 1)),
                value => to.saturate(value as i128),
            })
        }
        (Type::Floats((to, 1)), Type::Integer(from)) => it.compute(move |[a]| {
            let (value, low) = (from.value(a), from.value(a) % (1 << 32));
            let (high, low) = ((value - low) as f64, low as f64);
            to.round(if to == Float::F64 { high + low } else { sum_to_odd(high, low) }, rounding)
        }),
        (Type::Floats((to, 1)), Type::Floats((from, 1))) => {
            let saturates = it.flag("sat");
            it.compute(move |[a]| {
                let value = whole.map_or(from.widen(a), |whole| to_whole(from.widen(a), whole));
                let value = if saturates && value.is_nan() { 0.0 } else { value };
                to.round(if saturates { value.clamp(0.0, 1.0) } else { value }, rounding)
            })
        }
        // The first operand goes to the upper half.
        (Type::Floats((to, 2)), Type::Floats((from @ Float::F32, 1))) => {
            it.compute(move |[a, b]| {
                to.round(from.widen(a), rounding) << 16 | to.round(from.widen(b), rounding)
            })
        }
        _ => None,
    }
}
