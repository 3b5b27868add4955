//! PTX's scalar types, and rounding to them.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    F16,
    Bf16,
    F32,
    F64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Float {
    pub fn bits(self) -> u32 {
        match self {
            Self::F16 | Self::Bf16 => 16,
            Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    pub fn size(self) -> usize {
        self.bits() as usize / 8
    }

    #[inline]
    pub fn widen(self, bits: u64) -> f64 {
        match self {
            Self::F16 => f16::from_bits(bits as u16).to_f32().into(),
            Self::Bf16 => bf16::from_bits(bits as u16).to_f32().into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
        }
    }

    /// Rounds to the nearest. A card's NaN has every bit set but the sign.
    #[inline]
    pub fn nearest(self, value: f64) -> u64 {
        // Rounded to odd, so that the second rounding is as good as the only one.
        let single = || {
            let toward_zero = Self::F32.direct(Self::F32.nearest(value), value, Rounding::Zero);
            f32::from_bits(toward_zero as u32 | u32::from(Self::F32.widen(toward_zero) != value))
        };
        match self {
            _ if value.is_nan() => u64::MAX >> (65 - self.bits()),
            Self::F16 => f16::from_f32(single()).to_bits().into(),
            Self::Bf16 => bf16::from_f32(single()).to_bits().into(),
            Self::F32 => (value as f32).to_bits().into(),
            Self::F64 => value.to_bits(),
        }
    }

    pub fn round(self, value: f64, rounding: Rounding) -> u64 {
        self.direct(self.nearest(value), value, rounding)
    }

    /// Moves the `nearest` number to the side of `value` that `rounding` asks for.
    fn direct(self, nearest: u64, value: f64, rounding: Rounding) -> u64 {
        let outward = match rounding {
            Rounding::Nearest => return nearest,
            Rounding::Zero => false,
            Rounding::Down => value < 0.0,
            Rounding::Up => value > 0.0,
        };
        let (got, wanted) = (self.widen(nearest).abs(), value.abs());
        nearest + u64::from(outward && got < wanted) - u64::from(!outward && got > wanted)
    }

    /// Zero in place of a subnormal number, as `.ftz` asks.
    pub fn flush(self, bits: u64) -> u64 {
        let smallest = if self == Self::F16 { 2f64.powi(-14) } else { f32::MIN_POSITIVE.into() };
        if self.widen(bits).abs() < smallest { bits & 1 << (self.bits() - 1) } else { bits }
    }

    pub fn decode(self, bytes: &[u8]) -> impl Iterator<Item = f32> {
        bytes.chunks(self.size()).map(move |bytes| self.widen(from_bytes(bytes)) as f32)
    }

    pub fn encode(self, values: impl IntoIterator<Item = f32>) -> Vec<u8> {
        let bytes = |value: f32| self.nearest(value.into()).to_le_bytes().into_iter();
        values.into_iter().flat_map(|value| bytes(value).take(self.size())).collect()
    }
}

/// `a + b` rounded to odd, so that rounding it to a narrower type gives what the exact sum would.
#[inline]
pub fn sum_to_odd(a: f64, b: f64) -> f64 {
    let sum = a + b;
    let error = (a - (sum - (sum - a))) + (b - (sum - a));
    match sum.to_bits() % 2 {
        0 if error > 0.0 => sum.next_up(),
        0 if error < 0.0 => sum.next_down(),
        _ => sum,
    }
}

/// A predicate is an unsigned integer of one bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Integer {
    pub bits: u32,
    pub signed: bool,
}

impl Integer {
    pub const WORD: Self = Self { bits: 32, signed: false };

    /// The low bits of a register, with zeros or their sign above them.
    #[inline]
    pub fn extend(self, register: u64) -> u64 {
        let (top, unused) = (register << (64 - self.bits), 64 - self.bits);
        if self.signed { (top as i64 >> unused) as u64 } else { top >> unused }
    }

    #[inline]
    pub fn value(self, register: u64) -> i128 {
        let extended = self.extend(register);
        if self.signed { (extended as i64).into() } else { extended.into() }
    }

    pub fn saturate(self, value: i128) -> u64 {
        let count = 1i128 << self.bits;
        let least = if self.signed { -count / 2 } else { 0 };
        value.clamp(least, least + count - 1) as u64
    }
}

#[inline]
pub fn from_bytes(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rounding_takes_its_side() {
        let modes = [Rounding::Nearest, Rounding::Zero, Rounding::Down, Rounding::Up];
        let round = |value| modes.map(|mode| Float::F16.widen(Float::F16.round(value, mode)));
        assert_eq!(round(2049.0), [2048.0, 2048.0, 2048.0, 2050.0]);
        assert_eq!(round(-2049.000000001), [-2050.0, -2048.0, -2050.0, -2048.0]);
        assert_eq!(round(1e6), [f64::INFINITY, 65504.0, 65504.0, f64::INFINITY]);
        assert_eq!(round(1e-30), [0.0, 0.0, 0.0, 2f64.powi(-24)]);
        assert_eq!(Float::F32.nearest(f64::NAN), 0x7fff_ffff);
    }

    #[test]
    fn a_sum_is_rounded_once() {
        let tie = 1.0 + 2f64.powi(-24);
        assert_eq!([0.0, 1e-30].map(|it| sum_to_odd(tie, it) as f32), [1.0, 1.0 + f32::EPSILON]);
    }
}
