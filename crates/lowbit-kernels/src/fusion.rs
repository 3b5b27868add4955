//! Takes an operation through Fusion by hand, since `backend_extension` takes no list of tensors.

use burn::backend::DispatchTensor;
use burn::backend::fusion::custom::{
    CustomOpIr, HandleContainer, OperationFn, OperationIr, StreamId, TensorIr,
};
use burn::backend::fusion::{Fusion, FusionBackend, FusionHandle};
use burn::backend::tensor::FloatTensor;
use burn::tensor::{DType, Shape};

use crate::autodiff::primitive;
use crate::cube::{CubeBackend, CubeTensor};

pub type Fused = Fusion<CubeBackend>;
type Handles = HandleContainer<FusionHandle<<CubeBackend as FusionBackend>::FusionRuntime>>;

/// Queues `work` on at least one tensor. It makes `outputs` of these shapes and types.
pub fn register(
    name: &'static str,
    tensors: Vec<DispatchTensor>,
    outputs: Vec<(Shape, DType)>,
    work: impl Fn(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + Sync + 'static,
) -> Vec<FloatTensor<Fused>> {
    let tensors: Vec<_> = tensors.into_iter().map(primitive::<Fused, _>).collect();
    let client = tensors[0].client.clone();
    let blank = |(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype);
    let outputs: Vec<_> = outputs.into_iter().map(blank).collect();
    let inputs: Vec<_> = tensors.into_iter().map(|tensor| tensor.into_ir()).collect();
    let description = OperationIr::Custom(CustomOpIr::new(name, &inputs, &outputs));
    let operation = OperationFn(move |handles: &mut Handles| {
        // CubeCL has one type of tensor, so the calls for floats serve bytes too.
        let tensors = inputs.iter().map(|input| handles.get_float_tensor::<CubeBackend>(input));
        for (output, tensor) in outputs.iter().zip(work(tensors.collect())) {
            handles.register_float_tensor::<CubeBackend>(&output.id, tensor);
        }
        Ok(())
    });
    client.register(StreamId::current(), description, operation)
}
