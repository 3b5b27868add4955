use burn::backend::TensorMetadata;
use burn::backend::ops::FloatTensorOps;
use burn::tensor::DType;
use burn_cubecl::kernel::matmul::{MatmulStrategy, matmul};

#[cfg(feature = "cuda")]
use super::cublas;
use super::{MatmulKernels, product_shape};
use crate::cube::*;
use crate::elementwise::ElementwiseKernels;
use crate::optional::Optional;
use crate::reduce::ReduceKernels;

/// One unit per result.
#[cube(launch, address_type = "dynamic")]
fn direct_kernel<X: Float, O: Float>(
    lhs: &Tensor<X>,
    rhs: &Tensor<X>,
    mut output: LinearViewMut<'_, O>,
    #[comptime] rank: usize,
    #[define(X, O)] _types: [ElemType; 2],
) {
    if !output.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let (rows, columns) = (lhs.shape(rank - 2), rhs.shape(rank - 1));
    let mut left = ABSOLUTE_POS / columns % rows * lhs.stride(rank - 2);
    let mut right = ABSOLUTE_POS % columns * rhs.stride(rank - 1);
    let mut batch = ABSOLUTE_POS / (rows * columns);
    #[unroll]
    for outward in 0..rank - 2 {
        let axis = rank - 3 - outward;
        left += batch % lhs.shape(axis) * lhs.stride(axis);
        right += batch % lhs.shape(axis) * rhs.stride(axis);
        batch /= lhs.shape(axis);
    }
    let mut sum = 0.0f32;
    for step in 0..lhs.shape(rank - 1) {
        let a = f32::cast_from(lhs[left + step * lhs.stride(rank - 1)]);
        sum += a * f32::cast_from(rhs[right + step * rhs.stride(rank - 2)]);
    }
    output.write(ABSOLUTE_POS, O::cast_from(sum));
}

fn direct_product(lhs: CubeTensor, rhs: CubeTensor, dtype: DType) -> CubeTensor {
    let output = empty(&lhs, product_shape(&lhs.shape(), &rhs.shape()), dtype);
    let grid = Grid::units(len(&output), &[&lhs, &rhs, &output]);
    let (rank, types) = (lhs.rank(), [element(&lhs), element(&output)]);
    launch!(direct_kernel[grid](
        lhs.into_tensor_arg(),
        rhs.into_tensor_arg(),
        view(&output),
        rank,
        types,
    ));
    output
}

impl MatmulKernels for CubeBackend {
    fn product(lhs: CubeTensor, rhs: CubeTensor, dtype: DType) -> CubeTensor {
        #[cfg(feature = "cuda")]
        if cublas::serves(&lhs, &rhs) {
            if cublas::writes(lhs.dtype, dtype) {
                let output = empty(&lhs, product_shape(&lhs.shape(), &rhs.shape()), dtype);
                return cublas::multiply(lhs, rhs, output, cublas::Extra::None);
            }
            return Self::float_cast(Self::product(lhs, rhs, DType::F32), dtype.into());
        }
        // Burn's kernels are for real GPUs. On the CPU runtime they take minutes to tune or ask
        // for too much shared memory, and they crash Mesa's software driver.
        if is_software(&lhs.client) {
            return direct_product(lhs, rhs, dtype);
        }
        // And on NVIDIA's cards they may cut FP32 to TF32, which is as coarse as FP16.
        #[cfg(feature = "cuda")]
        if crate::cuda::is_cuda(&lhs.client) && lhs.dtype == DType::F32 {
            return direct_product(lhs, rhs, dtype);
        }
        matmul(lhs, rhs, None, MatmulStrategy::default(), dtype)
            .unwrap_or_else(|error| panic!("this device has no kernel for the product: {error:?}"))
    }

    fn product_plus(
        lhs: CubeTensor,
        rhs: CubeTensor,
        bias: Optional<Self>,
        addend: Optional<Self>,
    ) -> CubeTensor {
        let (dtype, bias, addend) = (lhs.dtype, bias.get(), addend.get());
        let addend = match addend {
            Some(sums) if bias.is_none() && sums.can_mut() => {
                return Self::add_product(sums, lhs, rhs);
            }
            shared => shared,
        };
        #[cfg(feature = "cuda")]
        if cublas::serves(&lhs, &rhs) {
            let output = empty(&lhs, product_shape(&lhs.shape(), &rhs.shape()), dtype);
            return cublas::multiply(lhs, rhs, output, cublas::Extra::Terms { bias, addend });
        }
        let biased = bias.into_iter().fold(Self::product(lhs, rhs, dtype), |product, bias| {
            let row = [1, len(&bias)].into();
            Self::float_add(product, Self::float_reshape(bias, row))
        });
        addend.into_iter().fold(biased, Self::add_into)
    }

    fn parameter_gradients(grad: CubeTensor, x: CubeTensor) -> (CubeTensor, CubeTensor) {
        let (dtype, lhs) = (grad.dtype, Self::float_swap_dims(grad.clone(), 0, 1));
        #[cfg(feature = "cuda")]
        if cublas::serves(&lhs, &x) && cublas::sums_rows(&lhs, &x) {
            let output = empty(&x, product_shape(&lhs.shape(), &x.shape()), dtype);
            let sums = empty(&x, [row_length(&grad)], dtype);
            return (cublas::multiply(lhs, x, output, cublas::Extra::RowSums(sums.clone())), sums);
        }
        (Self::product(lhs, x, dtype), Self::sum_columns(grad, dtype))
    }

    fn add_product(total: CubeTensor, lhs: CubeTensor, rhs: CubeTensor) -> CubeTensor {
        #[cfg(feature = "cuda")]
        if cublas::serves(&lhs, &rhs) && cublas::writes(lhs.dtype, total.dtype) {
            return cublas::multiply(lhs, rhs, dense(exclusive(total)), cublas::Extra::Output);
        }
        let product = Self::product(lhs, rhs, DType::F32);
        if product.shape() == total.shape() {
            return Self::add_into(total, product);
        }
        let leading: Vec<burn::tensor::Slice> =
            product.shape().iter().map(|&size| (0..size).into()).collect();
        let sum = Self::add_into(product, Self::float_slice(total.clone(), &leading));
        let sum = Self::float_cast(sum, total.dtype.into());
        Self::float_slice_assign(total, &leading, sum)
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    direct_product(gpu.floats([4, 12, 128, 64]), gpu.floats([4, 12, 64, 128]), gpu.dtype);
});
