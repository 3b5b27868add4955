//! Arithmetic on floats. It is done in FP64, and rounded as if it had been exact.

use super::decode::Decoder;
use super::integers::comparison;
use super::warp::Action;
use crate::number::{Float, Rounding, sum_to_odd};

#[derive(Clone, Copy)]
struct Format {
    float: Float,
    /// In a register.
    count: u32,
    rounding: Rounding,
    flushes: bool,
    is_approximate: bool,
}

impl Format {
    fn read(self, register: u64, place: u32) -> f64 {
        let bits = register >> (place * self.float.bits());
        self.float.widen(if self.flushes { self.float.flush(bits) } else { bits })
    }

    fn write(self, value: f64, place: u32) -> u64 {
        let mut bits = self.float.round(value, self.rounding);
        // Wrong by up to one place, of the two that the ISA allows, unless the result is exact.
        if self.is_approximate && value.is_finite() && self.float.widen(bits) != value {
            bits &= !1;
        }
        (if self.flushes { self.float.flush(bits) } else { bits }) << (place * self.float.bits())
    }

    fn compute<const N: usize>(
        self,
        it: &mut Decoder,
        function: impl Fn([f64; N]) -> f64 + Send + 'static,
    ) -> Option<Action> {
        use Float::F32;
        match self {
            Self {
                float: F32,
                count: 1,
                rounding: Rounding::Nearest,
                flushes: false,
                is_approximate: false,
            } => it.compute(move |all| F32.nearest(function(all.map(|it| F32.widen(it))))),
            _ => it.compute(move |all: [u64; N]| {
                let result =
                    |place| self.write(function(all.map(|it| self.read(it, place))), place);
                (0..self.count).map(result).sum()
            }),
        }
    }
}

pub fn decode(name: &str, (float, count): (Float, u32), it: &mut Decoder) -> Option<Action> {
    // An operation without one may be fused by the assembler. Here none is.
    let rounding = it.rounding("").unwrap_or(Rounding::Nearest);
    let (flushes, is_approximate) = (it.flag("ftz"), it.flag("approx"));
    let format = Format { float, count, rounding, flushes, is_approximate };
    let is_double = float == Float::F64;
    (!is_double || rounding == Rounding::Nearest).then_some(())?;
    let sum = move |a: f64, b: f64| if is_double { a + b } else { sum_to_odd(a, b) };
    let signs: u64 = (1..=count).map(|place| 1 << (place * float.bits() - 1)).sum();
    match name {
        "add" => format.compute(it, move |[a, b]| sum(a, b)),
        "sub" => format.compute(it, move |[a, b]| sum(a, -b)),
        "mul" => format.compute(it, |[a, b]| a * b),
        "div" => format.compute(it, |[a, b]| a / b),
        "fma" if is_double => format.compute(it, |[a, b, c]| a.mul_add(b, c)),
        "fma" => format.compute(it, |[a, b, c]| sum_to_odd(a * b, c)),
        "neg" => format.compute(it, |[a]| -a),
        "abs" => format.compute(it, |[a]| a.abs()),
        "rcp" => format.compute(it, |[a]| 1.0 / a),
        "sqrt" => format.compute(it, |[a]| a.sqrt()),
        "rsqrt" => format.compute(it, |[a]| 1.0 / a.sqrt()),
        "ex2" => format.compute(it, |[a]| a.exp2()),
        "lg2" => format.compute(it, |[a]| a.log2()),
        "copysign" => it.compute(move |[sign, size]| sign & signs | size & !signs),
        "min" | "max" => {
            let (is_min, keeps_nan) = (name == "min", it.flag("NaN"));
            format.compute(it, move |[a, b]| match (a.is_nan(), b.is_nan()) {
                (false, false) if a.total_cmp(&b).is_lt() == is_min => a,
                (false, true) if !keeps_nan => a,
                (true, false) if keeps_nan => a,
                _ => b,
            })
        }
        "setp" => {
            let (holds, if_unordered) = it.take(|word| match word.strip_suffix('u') {
                Some(ordered) => Some((comparison(ordered)?, true)),
                None => Some((comparison(word)?, word == "nan")),
            })?;
            it.compute_each(count, move |place, [a, b]| {
                let order = format.read(a, place).partial_cmp(&format.read(b, place));
                order.map_or(if_unordered, holds).into()
            })
        }
        _ => None,
    }
}
