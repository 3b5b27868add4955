//! AArch64 with NEON.

use std::arch::aarch64::*;
use std::arch::is_aarch64_feature_detected;

use bytemuck::cast;
use half::f16;

use super::{Cpu, Eight};

/// Proof that the CPU has NEON: only [`Neon::detect`] makes one.
#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    #[inline]
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }

    #[inline(always)]
    fn transpose_quarter(self, [a, b, c, d]: [float32x4_t; 4]) -> [float32x4_t; 4] {
        // SAFETY: `self` proves NEON.
        unsafe {
            let low = (vzip1q_f32(a, c), vzip1q_f32(b, d));
            let high = (vzip2q_f32(a, c), vzip2q_f32(b, d));
            [
                vzip1q_f32(low.0, low.1),
                vzip2q_f32(low.0, low.1),
                vzip1q_f32(high.0, high.1),
                vzip2q_f32(high.0, high.1),
            ]
        }
    }
}

impl Cpu for Neon {
    #[inline(always)]
    fn widen_eight(self, halves: &Eight<f16>) -> Eight<f32> {
        let [low, high]: [uint16x4_t; 2] = cast(*halves);
        // SAFETY: `self` proves NEON.
        cast(unsafe {
            [vcvt_f32_f16(vreinterpret_f16_u16(low)), vcvt_f32_f16(vreinterpret_f16_u16(high))]
        })
    }

    #[inline(always)]
    fn narrow_eight(self, floats: &Eight<f32>) -> Eight<f16> {
        let [low, high]: [float32x4_t; 2] = cast(*floats);
        // SAFETY: `self` proves NEON.
        cast(unsafe {
            [vreinterpret_u16_f16(vcvt_f16_f32(low)), vreinterpret_u16_f16(vcvt_f16_f32(high))]
        })
    }

    #[inline(always)]
    fn transpose(self, rows: Eight<Eight<f32>>) -> Eight<Eight<f32>> {
        let rows: [[[float32x4_t; 2]; 4]; 2] = cast(rows);
        let mut columns = rows;
        for (down, rows) in rows.iter().enumerate() {
            for (across, columns) in columns.iter_mut().enumerate() {
                let quarter = self.transpose_quarter(rows.map(|row| row[across]));
                for (column, values) in columns.iter_mut().zip(quarter) {
                    column[down] = values;
                }
            }
        }
        cast(columns)
    }
}
