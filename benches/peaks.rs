//! The most operations a second that this CPU does in each arithmetic: multiply-adds in registers
//! alone, in enough independent chains to fill every unit.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::time::Instant;

use pulp::{Simd, WithSimd};

const STEPS: usize = 10_000_000;

/// Returns the operations that it has done.
type Loop = fn() -> f64;

/// The best of `rounds`, on all threads at once, for each arithmetic that has an instruction.
pub fn measure(rounds: u32) -> BTreeMap<&'static str, f64> {
    let rate = |body: Loop| {
        let started = Instant::now();
        rayon::broadcast(|_| body()).iter().sum::<f64>() / started.elapsed().as_secs_f64()
    };
    let floats: (_, Loop) = ("FP32", || pulp::Arch::new().dispatch(Fma));
    let others = cfg_select! {
        target_arch = "x86_64" => x86::loops(),
        _ => [],
    };
    let loops: Vec<_> = [floats].into_iter().chain(others).collect();
    let mut best = BTreeMap::new();
    // In turns, since the machine's speed drifts.
    for &(name, body) in (0..rounds).flat_map(|_| &loops) {
        let peak = best.entry(name).or_insert(0.0);
        *peak = rate(body).max(*peak);
    }
    best
}

/// `advance` multiplies and adds so many `terms`.
#[inline(always)]
fn chains<V: Copy, const COUNT: usize>(start: V, terms: usize, advance: impl Fn(V, V) -> V) -> f64 {
    let (mut sums, factor) = black_box(([start; COUNT], start));
    for _ in 0..STEPS {
        for sum in &mut sums {
            *sum = advance(*sum, factor);
        }
    }
    black_box(sums);
    (2 * COUNT * terms) as f64 * STEPS as f64
}

struct Fma;

impl WithSimd for Fma {
    type Output = f64;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f64 {
        let start = simd.splat_f32s(1e-3);
        let advance = |sum, x| simd.mul_add_e_f32s(x, x, sum);
        match S::REGISTER_COUNT < 32 {
            true => chains::<_, 12>(start, S::F32_LANES, advance),
            false => chains::<_, 24>(start, S::F32_LANES, advance),
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use pulp::bytemuck::cast;

    use super::{Loop, chains};

    pub fn loops() -> impl Iterator<Item = (&'static str, Loop)> {
        // SAFETY: each is kept only if the CPU has its feature.
        let all: [(_, _, Loop); 2] = [
            (is_x86_feature_detected!("avx512bf16"), "BF16", || unsafe { pairs() }),
            (is_x86_feature_detected!("avx512vnni"), "INT8", || unsafe { bytes() }),
        ];
        all.into_iter().filter_map(|(is_there, name, body)| is_there.then_some((name, body)))
    }

    #[target_feature(enable = "avx512bf16")]
    fn pairs() -> f64 {
        chains::<_, 24>(_mm512_set1_ps(0.5), 32, |sum, x| _mm512_dpbf16_ps(sum, cast(x), cast(x)))
    }

    #[target_feature(enable = "avx512vnni")]
    fn bytes() -> f64 {
        chains::<_, 24>(_mm512_set1_epi8(1), 64, |sum, x| _mm512_dpbusd_epi32(sum, x, x))
    }
}
