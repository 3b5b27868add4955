//! The CPU's peak FP32 rate, and our matrix products beside Flex's on the shapes of a step.

use std::hint::black_box;
use std::time::Instant;

use burn::tensor::{DType, Device, Distribution, Tensor};
use clap::Parser;
use pulp::{Simd, WithSimd};

/// As in the `neox8` binary.
#[global_allocator]
static ALLOCATOR: neox_alloc::Allocator = neox_alloc::Allocator;

#[derive(Parser)]
struct Args {
    /// Each figure is the best of this many, taken in turn with the others.
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// A layer's three products, by which operands are stored transposed.
const PASSES: [(&str, [bool; 2]); 3] = [
    ("forward", [false, true]),
    ("input gradient", [false, false]),
    ("weight gradient", [true, false]),
];

/// A name, and the tokens, inputs and outputs of one product.
const LAYERS: [(&str, [usize; 3]); 4] = [
    ("125M MLP", [1024, 768, 3072]),
    ("125M attention output", [1024, 768, 768]),
    ("125M head", [512, 768, 50_304]),
    ("14m head", [512, 128, 50_304]),
];

/// Multiply-adds in registers alone, in enough independent chains to fill every FMA unit.
struct Chains;

impl WithSimd for Chains {
    /// The operations done.
    type Output = f64;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f64 {
        if S::REGISTER_COUNT < 32 { chains::<S, 12>(simd) } else { chains::<S, 24>(simd) }
    }
}

#[inline(always)]
fn chains<S: Simd, const COUNT: usize>(simd: S) -> f64 {
    const STEPS: usize = 20_000_000;
    let (mut sums, factor) = black_box(([simd.splat_f32s(1.0); COUNT], simd.splat_f32s(1e-3)));
    for _ in 0..STEPS {
        for sum in &mut sums {
            *sum = simd.mul_add_e_f32s(factor, factor, *sum);
        }
    }
    black_box(sums);
    (2 * COUNT * S::F32_LANES) as f64 * STEPS as f64
}

/// GFLOP/s on all threads at once.
fn peak() -> f64 {
    let started = Instant::now();
    let operations: f64 = rayon::broadcast(|_| pulp::Arch::new().dispatch(Chains)).iter().sum();
    operations / started.elapsed().as_secs_f64() / 1e9
}

fn operand([rows, columns]: [usize; 2], transposed: bool, dtype: DType) -> Tensor<2> {
    let random = |shape| {
        Tensor::<2>::random(shape, Distribution::Uniform(-1.0, 1.0), (&Device::flex(), dtype))
    };
    if transposed { random([columns, rows]).transpose() } else { random([rows, columns]) }
}

/// The GFLOP/s of Flex in FP32, and ours in FP32, FP16, BF16, and from FP16 through INT8.
fn rates([m, k, n]: [usize; 3], transposed: [bool; 2], rounds: u32) -> [f64; 5] {
    let operands = [DType::F32, DType::F32, DType::F16, DType::BF16, DType::F16].map(|dtype| {
        (operand([m, k], transposed[0], dtype), operand([k, n], transposed[1], dtype), dtype)
    });
    let mut best = [0f64; 5];
    for _ in 0..rounds {
        for (index, (lhs, rhs, dtype)) in operands.iter().cloned().enumerate() {
            let started = Instant::now();
            black_box(match index {
                0 => lhs.matmul(rhs),
                4 => lowbit_kernels::int8_matmul(lhs, rhs, None, dtype),
                _ => lowbit_kernels::matmul(lhs, rhs, dtype),
            });
            let rate = 2e-9 * (m * k) as f64 * n as f64 / started.elapsed().as_secs_f64();
            best[index] = best[index].max(rate);
        }
    }
    best
}

fn main() {
    // SAFETY: no other thread has started.
    unsafe { neox_alloc::keep_memory_between_steps() };
    let args = Args::parse();
    println!(
        "| GFLOP/s | m x k x n | Flex FP32 | FP32 | FP16 | BF16 | INT8 |\n{}|",
        "|---".repeat(7)
    );
    let mut best_peak = 0f64;
    for (layer, [tokens, inputs, outputs]) in LAYERS {
        let shapes =
            [[tokens, inputs, outputs], [tokens, outputs, inputs], [outputs, tokens, inputs]];
        for ((pass, transposed), [m, k, n]) in PASSES.into_iter().zip(shapes) {
            let rates = rates([m, k, n], transposed, args.rounds).map(|rate| format!("{rate:.0}"));
            println!("| {layer}, {pass} | {m} x {k} x {n} | {} |", rates.join(" | "));
            best_peak = best_peak.max(peak());
        }
    }
    println!("\nPeak: {best_peak:.0} GFLOP/s on {} threads", rayon::current_num_threads());
}
