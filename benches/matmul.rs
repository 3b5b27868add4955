//! The CPU's peak rates, and our matrix products beside Flex's on the shapes of a step.

mod peaks;

use std::hint::black_box;
use std::time::Instant;

use burn::tensor::{DType, Device, Distribution, Tensor};
use clap::Parser;

/// As in the `neox8` binary.
#[global_allocator]
static ALLOCATOR: neox_alloc::Allocator = neox_alloc::Allocator;

#[derive(Parser)]
struct Args {
    /// Each figure is the best of this many, taken in turn with the others.
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Print only the peaks, as JSON in operations a second.
    #[arg(long)]
    peaks: bool,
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
    let peaks = peaks::measure(args.rounds);
    if args.peaks {
        return println!("{}", serde_json::json!(peaks));
    }
    println!(
        "| GFLOP/s | m x k x n | Flex FP32 | FP32 | FP16 | BF16 | INT8 |\n{}|",
        "|---".repeat(7)
    );
    for (layer, [tokens, inputs, outputs]) in LAYERS {
        let shapes =
            [[tokens, inputs, outputs], [tokens, outputs, inputs], [outputs, tokens, inputs]];
        for ((pass, transposed), [m, k, n]) in PASSES.into_iter().zip(shapes) {
            let rates = rates([m, k, n], transposed, args.rounds).map(|rate| format!("{rate:.0}"));
            println!("| {layer}, {pass} | {m} x {k} x {n} | {} |", rates.join(" | "));
        }
    }
    let peaks: Vec<_> = peaks.iter().map(|(name, it)| format!("{name} {:.0}", it / 1e9)).collect();
    println!("\nPeaks on {} threads: {}", rayon::current_num_threads(), peaks.join(", "));
}
