//! What only the host's kernels do: cut work by the number of threads, and write into buffers that
//! nothing has cleared.

use burn::tensor::{DType, Device, Tensor};
use lowbit_kernels::*;

use crate::attention::{Case, near};
use crate::support::*;

/// Values whose products and sums round, so that their order shows.
fn inexact<const D: usize>(shape: [usize; D], seed: u64, dtype: DType) -> Tensor<D> {
    (random(shape, seed, DType::F32, &Device::flex()) * 0.937).cast(dtype)
}

/// Checks that `work` gives the same finite values on pools of several sizes, each time after
/// leaving NaN in the memory that the allocator hands out next.
fn same_on_any_pool(what: &str, work: impl Fn() -> Vec<Vec<f32>> + Sync) {
    let results = [1, 2, 5, 48].map(|threads| {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
            drop(std::hint::black_box(vec![vec![u8::MAX; 1 << 16]; 64]));
            work()
        })
    });
    assert!(results[0].iter().flatten().all(|value| value.is_finite()), "{what}");
    assert!(results.iter().all(|result| *result == results[0]), "{what}");
}

#[test]
fn products_do_not_depend_on_the_thread_count() {
    for [m, k, n] in [[601, 300, 530], [50, 13_000, 70], [1, 300, 2100]] {
        let (lhs, rhs) = (inexact([m, k], 0, DType::F16), inexact([k, n], 1, DType::F16));
        same_on_any_pool(&format!("{m}x{k}x{n}"), || {
            vec![values(&matmul(lhs.clone(), rhs.clone(), DType::F32))]
        });
    }
}

#[test]
fn a_long_sum_keeps_its_bias_and_its_total() {
    let (device, [m, k, n]) = (Device::flex(), [7, 9001, 19]);
    // Quarters, so that every FP32 sum is exact.
    let coarse = |shape, seed| (random::<2>(shape, seed, DType::F32, &device) * 4).round() / 4;
    let (x, weight) = (coarse([m, k], 0), coarse([n, k], 1));
    let (bias, total) = (coarse([1, n], 2), coarse([m, n], 3));
    let product = x.clone().matmul(weight.clone().transpose());

    let with_bias = linear(x.clone(), weight.clone(), Some(bias.clone().reshape([n])));
    assert_eq!(values(&with_bias), values(&(product.clone() + bias)));
    let [x, weight] = [x, weight].map(|operand| operand.cast(DType::BF16));
    let with_total = matmul_accumulate(total.clone(), x, weight.transpose());
    assert_eq!(values(&with_total), values(&(product + total)));
}

#[test]
fn an_empty_sum_is_zero() {
    let zeros = |shape| Tensor::<2>::zeros(shape, (&Device::flex(), DType::F16));
    drop(std::hint::black_box(vec![f32::NAN; 15]));
    assert_eq!(values(&matmul(zeros([3, 0]), zeros([0, 5]), DType::F32)), [0.0; 15]);
}

#[test]
fn a_product_reads_broadcast_operands() {
    let device = Device::flex();
    let row = random([1, 9], 0, DType::F32, &device).expand([20, 9]);
    let column = random([9, 1], 1, DType::F32, &device).expand([9, 21]);
    let expected = values(&row.clone().matmul(column.clone()));
    assert_eq!(values(&matmul(row, column, DType::F32)), expected);
}

/// The output of attention over `qkv`, and the gradient of `qkv`.
fn attend(qkv: Tensor<2>, attention: impl Fn(Tensor<2>) -> Tensor<2>) -> Vec<Vec<f32>> {
    let qkv = qkv.autodiff().require_grad();
    let output = attention(qkv.clone());
    let (result, grad) = (values(&output), random(output.dims(), 9, qkv.dtype(), &Device::flex()));
    vec![result, values(&qkv.grad(&backward_from(output, grad)).unwrap())]
}

#[test]
fn attention_over_several_tiles_matches_reference_on_any_pool() {
    let whole = Case { dropout: 0.25, ..Case::new([2, 301], [2, 2, 20]) };
    check_attention(whole, ALL_TYPES);
    check_attention(Case { reach: Reach { alibi: false, ..near(7) }, ..whole }, &[DType::F16]);
    check_attention(Case { reach: near(100), ..whole }, &[DType::F32]);
    let packed = Case { examples: &[3, 93, 1, 190, 14, 96, 205], ..whole };
    check_attention(packed, ALL_TYPES);
    check_attention(Case { reach: near(100), ..packed }, &[DType::F32]);
    let (heads, scoring) = (Heads::new(3, 1, 20), Scoring { scale: 0.4, cap: Some(1.5) });
    check_attention(Case { heads, scoring, reach: near(100), ..packed }, &ALL_TYPES[..2]);
}

fn check_attention(case: Case, dtypes: &[DType]) {
    let qkv = |dtype| random(case.shape(), 0, dtype, &Device::flex());
    let expected = attend(qkv(DType::F64), |qkv| case.plain(qkv));
    for &dtype in dtypes {
        let fused = || attend(qkv(dtype), |qkv| case.fused(qkv));
        for (actual, expected) in fused().iter().zip(&expected) {
            assert_close(actual, expected, tolerance(dtype), &format!("{dtype:?}"));
        }
        same_on_any_pool(&format!("{dtype:?}"), fused);
    }
}
