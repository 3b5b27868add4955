//! Every instruction set's tile of registers, on whatever CPU runs the tests.

use burn::tensor::DType;
use half::bf16;
use pulp::{Scalar128b, Scalar256b, Scalar512b, Simd, f32x16};

use super::arithmetic::{Arithmetic, Floats as Plain};
use super::micro::{MicroKernel, Registers, best_kernel};
use super::{Packed, Product, Start};
use crate::host::{Floats, FloatsMut, Matrix, MatrixMut};

/// The fused shapes of NEON, AVX2 and AVX-512, over plain arrays.
const FUSED: [&dyn MicroKernel; 4] = [
    &Registers::<_, 4, 1>(Plain::<_, true>(Scalar128b)),
    &Registers::<_, 2, 1>(Plain::<_, true>(Scalar256b)),
    &Registers::<_, 4, 1>(Plain::<_, true>(Scalar512b)),
    &Registers::<_, 1, 1>(Plain::<_, true>(Scalar512b)),
];
const PORTABLE: &dyn MicroKernel = &Registers::<_, 2, 1>(Plain::<_, false>(Scalar128b));
const PAIRS: &dyn MicroKernel = &Registers::<_, 4, 2>(HighThenLow);

/// `vdpbf16ps`, as its manual gives it for normal numbers.
#[derive(Clone, Copy)]
struct HighThenLow;

impl Arithmetic<2> for HighThenLow {
    type Simd = Scalar512b;
    const DTYPE: DType = DType::BF16;

    fn round(self, sums: f32x16, bytes: &mut [u8]) {
        FloatsMut::new(bytes, DType::BF16).narrow(0, &bytemuck::cast::<_, [f32; 16]>(sums));
    }

    fn simd(self) -> Scalar512b {
        Scalar512b
    }

    fn multiply_add(self, a: f32x16, b: f32x16, sums: f32x16) -> f32x16 {
        [0, 16].into_iter().fold(sums, |sums, shift| {
            let half =
                |words| bytemuck::cast::<_, [u32; 16]>(words).map(|it| it << shift >> 16 << 16);
            Scalar512b.mul_add_f32s(bytemuck::cast(half(a)), bytemuck::cast(half(b)), sums)
        })
    }
}

/// Multiples of 1/8 in [-1, 1]: every type holds them, and their sums are exact.
pub fn eighths(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|i| ((((i + seed) * 2_654_435_761) >> 11) % 17) as f32 / 8.0 - 1.0).collect()
}

/// A matrix in a buffer that ends with its last element, and has NaN between its runs.
pub struct Stored {
    words: Vec<u32>,
    bytes: usize,
    dtype: DType,
    runs: [usize; 2],
    transposed: bool,
}

impl Stored {
    const GAP: usize = 3;

    pub fn new(
        values: &[f32],
        [rows, columns]: [usize; 2],
        dtype: DType,
        transposed: bool,
    ) -> Self {
        let runs = if transposed { [columns, rows] } else { [rows, columns] };
        let pitch = Self::GAP + runs[1];
        let mut floats = vec![f32::NAN; runs[0] * pitch];
        for (index, &value) in values.iter().enumerate() {
            let (row, column) = (index / columns, index % columns);
            let (run, place) = if transposed { (column, row) } else { (row, column) };
            floats[run * pitch + Self::GAP + place] = value;
        }
        let (mut words, bytes) = (vec![0; floats.len()], floats.len() * dtype.size());
        FloatsMut::new(bytemuck::cast_slice_mut(&mut words), dtype).narrow(0, &floats);
        Self { words, bytes, dtype, runs, transposed }
    }

    pub fn view(&self) -> Matrix<'_> {
        let data = Floats::new(&bytemuck::cast_slice(&self.words)[..self.bytes], self.dtype);
        let pitch = Self::GAP + self.runs[1];
        let matrix = Matrix::new(data, pitch).columns(Self::GAP..pitch);
        if self.transposed { matrix.transposed() } else { matrix }
    }
}

fn run(kernel: &dyn MicroKernel, operands: &[Stored; 2], start: Start, old: &[f32]) -> Vec<f32> {
    let ([lhs, rhs], mut sums) = (operands.each_ref().map(Stored::view), old.to_vec());
    let output = MatrixMut::of_f32(&mut sums, rhs.shape()[1]);
    Product { lhs, rhs, start, output }.run_with(kernel);
    sums
}

#[test]
fn every_register_tile_multiplies_every_layout_exactly() {
    let shapes = [
        [1, 1, 1],
        [5, 0, 9],
        [6, 8, 16],
        [7, 257, 65],
        [103, 19, 270],
        [13, 520, 7],
        [8, 1030, 64],
    ];
    for [m, k, n] in shapes {
        let (lhs, rhs) = (eighths(m * k, 1), eighths(k * n, 2));
        let (old, bias) = (eighths(m * n, 3), eighths(n, 4));
        let product = |i: usize| (0..k).map(|j| lhs[i / n * k + j] * rhs[j * n + i % n]).sum();
        let product: Vec<f32> = (0..m * n).map(product).collect();
        let addend = eighths(m * n, 5);
        let stored = Stored::new(&addend, [m, n], DType::F16, false);
        let both = Start::Terms { bias: Some(&bias), addend: Some(stored.view()) };
        let starts = [
            (Start::ZERO, product.clone()),
            (Start::bias(Some(&bias)), (0..m * n).map(|i| product[i] + bias[i % n]).collect()),
            (both, (0..m * n).map(|i| product[i] + bias[i % n] + addend[i]).collect()),
            (Start::Output, (0..m * n).map(|i| product[i] + old[i]).collect()),
        ];
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            for turned in [[false, false], [false, true], [true, false], [true, true]] {
                let operands = [
                    Stored::new(&lhs, [m, k], dtype, turned[0]),
                    Stored::new(&rhs, [k, n], dtype, turned[1]),
                ];
                let own = best_kernel(dtype, n);
                let pairs = (dtype == DType::BF16).then_some(PAIRS);
                for (index, kernel) in
                    FUSED.into_iter().chain([PORTABLE, own]).chain(pairs).enumerate()
                {
                    for (start, expected) in &starts {
                        assert!(
                            run(kernel, &operands, *start, &old) == *expected,
                            "kernel {index}, {m}x{k}x{n}, {dtype:?}, transposed {turned:?}"
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn instruction_sets_with_fma_round_alike() {
    let [m, k, n] = [9, 300, 70];
    let inexact = |len| (0..len).map(|i| (i as f32).sin()).collect::<Vec<_>>();
    let operands = [[m, k], [k, n]]
        .map(|shape| Stored::new(&inexact(shape[0] * shape[1]), shape, DType::F32, false));
    let sums = |kernel| run(kernel, &operands, Start::Output, &inexact(m * n));
    let [first, others @ ..] = FUSED.map(sums);
    assert!(others.iter().all(|other| *other == first));
    assert!(sums(PORTABLE) != first, "these sums are meant to round");
}

#[test]
fn pairs_of_bf16_round_as_fma_does() {
    let [m, k, n] = [9, 1301, 70];
    let uneven = |len| (0..len).map(|i| (i as f32).sin().powi(5)).collect::<Vec<_>>();
    for turned in [[false, false], [false, true], [true, false], [true, true]] {
        let stored = |shape: [usize; 2], turned| {
            Stored::new(&uneven(shape[0] * shape[1]), shape, DType::BF16, turned)
        };
        let operands = [stored([m, k], turned[0]), stored([k, n], turned[1])];
        let sums = |kernel| run(kernel, &operands, Start::Output, &uneven(m * n));
        // BF16's products are exact in FP32, so here a CPU without FMA rounds the same too.
        let own = best_kernel(DType::BF16, n);
        assert!(sums(PAIRS) == sums(FUSED[0]) && sums(own) == sums(FUSED[0]), "{turned:?}");
    }
}

#[test]
fn sums_that_leave_the_registers_as_bf16_round_to_the_nearest() {
    let [m, k, n] = [7, 40, 128];
    let values = |len| (0..len).map(|i| (i as f32).sin()).collect::<Vec<_>>();
    let operands =
        [[m, k], [k, n]].map(|it| Stored::new(&values(it[0] * it[1]), it, DType::BF16, false));
    let exact = run(FUSED[0], &operands, Start::ZERO, &vec![0.0; m * n]);
    for kernel in [PAIRS, best_kernel(DType::BF16, n)] {
        let ([lhs, rhs], mut halves) =
            (operands.each_ref().map(Stored::view), vec![bf16::NAN; m * n]);
        let output =
            MatrixMut::new(FloatsMut::new(bytemuck::cast_slice_mut(&mut halves), DType::BF16), n);
        Product { lhs, rhs, start: Start::ZERO, output }.run_with(kernel);
        assert!(halves.into_iter().eq(exact.iter().map(|&sum| bf16::from_f32(sum))));
    }
}

#[test]
fn any_part_of_a_packed_operand_gives_the_sums_of_that_part() {
    let ([depth, columns], [row, column], [m, k, n]) = ([1200, 400], [64, 64], [7, 1101, 300]);
    for (dtype, turned) in [(DType::F16, false), (DType::BF16, false), (DType::BF16, true)] {
        let lhs = Stored::new(&eighths(m * k, 1), [m, k], dtype, false);
        let rhs = Stored::new(&eighths(depth * columns, 2), [depth, columns], dtype, turned);
        let (lhs, [mut found, mut expected]) =
            (lhs.view(), [f32::NAN, 0.0].map(|it| vec![it; m * n]));
        Packed::new(rhs.view(), dtype).multiply(
            lhs,
            [row, column],
            MatrixMut::of_f32(&mut found, n),
        );
        let rhs = rhs.view().rows(row..row + k).columns(column..column + n);
        Product { lhs, rhs, start: Start::ZERO, output: MatrixMut::of_f32(&mut expected, n) }.run();
        assert!(found == expected, "{dtype:?}, transposed {turned}");
    }
}
