use burn::backend::TensorMetadata;
use burn::backend::ops::FloatTensorOps;
use burn::tensor::{DType, Slice};
use burn_cubecl::kernel::matmul::{MatmulStrategy, matmul};

use super::MatmulKernels;
use crate::cube::{CubeBackend, CubeTensor, len};
use crate::elementwise::ElementwiseKernels;

impl MatmulKernels for CubeBackend {
    fn product(lhs: CubeTensor, rhs: CubeTensor, dtype: DType) -> CubeTensor {
        // The CPU runtime takes minutes to tune one shape, and has no tensor cores to choose.
        let strategy = match lhs.client.properties().hardware.num_cpu_cores {
            Some(_) => MatmulStrategy::Cube,
            None => MatmulStrategy::default(),
        };
        matmul(lhs, rhs, None, strategy, dtype)
            .unwrap_or_else(|error| panic!("this device has no kernel for the product: {error:?}"))
    }

    fn product_with_bias(lhs: CubeTensor, rhs: CubeTensor, bias: CubeTensor) -> CubeTensor {
        let dtype = lhs.dtype;
        let row = [1, len(&bias)].into();
        let bias = Self::float_reshape(Self::float_cast(bias, dtype.into()), row);
        Self::float_add(Self::product(lhs, rhs, dtype), bias)
    }

    fn add_product(total: CubeTensor, lhs: CubeTensor, rhs: CubeTensor) -> CubeTensor {
        let product = Self::product(lhs, rhs, DType::F32);
        if product.shape() == total.shape() {
            return Self::add_into(total, product);
        }
        let leading: Vec<Slice> = product.shape().iter().map(|&size| (0..size).into()).collect();
        let sum = Self::add_into(product, Self::float_slice(total.clone(), &leading));
        let sum = Self::float_cast(sum, total.dtype.into());
        Self::float_slice_assign(total, &leading, sum)
    }
}
