use burn::backend::ops::FloatTensorOps;
use burn::tensor::{FloatDType, IndexingUpdateOp, Shape};

use super::EmbeddingKernels;
use crate::cube::{CubeBackend, CubeTensor};

impl EmbeddingKernels for CubeBackend {
    fn sum_by_id(grad: CubeTensor, ids: CubeTensor, table: Shape) -> CubeTensor {
        let dtype = grad.dtype.into();
        let zeros = Self::float_zeros(table, &grad.device, FloatDType::F32);
        let terms = Self::float_cast(grad, FloatDType::F32);
        Self::float_cast(
            Self::float_select_assign(zeros, 0, ids, terms, IndexingUpdateOp::Add),
            dtype,
        )
    }
}
