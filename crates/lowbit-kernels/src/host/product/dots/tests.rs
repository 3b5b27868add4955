//! Every instruction set's lanes that the CPU running the tests has, or can imitate.

use burn::tensor::DType;
use pulp::{Scalar128b, Scalar256b};

use super::lanes::Widened;
use super::run;
use crate::host::product::tests::{Stored, eighths};
use crate::host::product::{Product, Start};
use crate::host::{Matrix, MatrixMut};

const KERNELS: [fn(Product); 3] = [
    |product| run(Widened(Scalar128b), product),
    |product| run(Widened(Scalar256b), product),
    |product| product.run_as_dots(),
];
const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

fn multiply(kernel: fn(Product), lhs: Matrix, rhs: Matrix, bias: &[f32]) -> Vec<f32> {
    let mut sums = vec![f32::NAN; lhs.shape()[0] * bias.len()];
    let output = MatrixMut::of_f32(&mut sums, bias.len());
    kernel(Product { lhs, rhs, start: Start::bias(Some(bias)), output });
    sums
}

#[test]
fn all_lanes_multiply_every_type_exactly() {
    for [m, k, n] in [[1, 1, 1], [4, 32, 6], [7, 1601, 65], [103, 19, 1000]] {
        let (lhs, rhs, bias) = (eighths(m * k, 1), eighths(k * n, 2), eighths(n, 3));
        let sum = |i: usize| (0..k).map(|j| lhs[i / n * k + j] * rhs[j * n + i % n]).sum::<f32>();
        let expected: Vec<f32> = (0..m * n).map(|i| sum(i) + bias[i % n]).collect();
        for dtype in TYPES {
            let lhs = Stored::new(&lhs, [m, k], dtype, false);
            let rhs = Stored::new(&rhs, [k, n], dtype, true);
            for (index, kernel) in KERNELS.into_iter().enumerate() {
                let found = multiply(kernel, lhs.view(), rhs.view(), &bias);
                assert!(found == expected, "kernel {index}, {m}x{k}x{n}, {dtype:?}");
            }
        }
    }
}

#[test]
fn a_row_has_the_same_bits_alone_as_among_others() {
    let [m, k, n] = [103, 1601, 13];
    let inexact = |len| (0..len).map(|i| (i as f32).sin()).collect::<Vec<_>>();
    for dtype in TYPES {
        let lhs = Stored::new(&inexact(m * k), [m, k], dtype, false);
        let rhs = Stored::new(&inexact(k * n), [k, n], dtype, true);
        for kernel in KERNELS {
            let of = |rows| multiply(kernel, lhs.view().rows(rows), rhs.view(), &inexact(n));
            let alone: Vec<_> = (0..m).flat_map(|row| of(row..row + 1)).collect();
            assert!(alone == of(0..m), "{dtype:?}");
        }
    }
}
