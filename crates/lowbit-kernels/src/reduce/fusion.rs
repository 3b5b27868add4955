use burn::backend::fusion::custom::{
    CustomOpIr, HandleContainer, OperationFn, OperationIr, StreamId, TensorIr,
};
use burn::backend::fusion::{Fusion, FusionBackend, FusionHandle};
use burn::backend::tensor::FloatTensor;
use burn::tensor::DType;

use super::SquareKernels;

impl<B: FusionBackend + SquareKernels> SquareKernels for Fusion<B> {
    fn sum_squares(tensors: Vec<FloatTensor<Self>>) -> FloatTensor<Self> {
        let client = tensors[0].client.clone();
        let inputs: Vec<_> = tensors.into_iter().map(|tensor| tensor.into_ir()).collect();
        let sums =
            TensorIr::uninit(client.create_empty_handle(), [inputs.len()].into(), DType::F32);
        let description = CustomOpIr::new("sum_squares", &inputs, std::slice::from_ref(&sums));
        let operation =
            OperationFn(move |handles: &mut HandleContainer<FusionHandle<B::FusionRuntime>>| {
                let tensors =
                    inputs.iter().map(|input| handles.get_float_tensor::<B>(input)).collect();
                handles.register_float_tensor::<B>(&sums.id, B::sum_squares(tensors));
                Ok(())
            });
        client.register(StreamId::current(), OperationIr::Custom(description), operation).remove(0)
    }
}
