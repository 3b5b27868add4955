//! Takes an operation through Fusion by hand, since `backend_extension` takes no list of tensors.

use burn::backend::fusion::custom::{
    CustomOpIr, HandleContainer, OperationFn, OperationIr, StreamId, TensorIr,
};
use burn::backend::fusion::{Fusion, FusionBackend, FusionHandle};
use burn::backend::tensor::FloatTensor;
use burn::tensor::{DType, Tensor};

use crate::cube::{CubeBackend, CubeTensor};

pub type Fused = Fusion<CubeBackend>;
type Handles = HandleContainer<FusionHandle<<CubeBackend as FusionBackend>::FusionRuntime>>;

/// Queues `work` on at least one tensor. It makes flat `outputs` of these lengths and types.
pub fn register(
    name: &'static str,
    tensors: Vec<Tensor<1>>,
    outputs: &[(usize, DType)],
    work: impl Fn(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + Sync + 'static,
) -> Vec<FloatTensor<Fused>> {
    let primitive =
        |x: Tensor<1>| x.try_into_primitive::<Fused>().expect("this backend has kernels");
    let tensors: Vec<_> = tensors.into_iter().map(primitive).collect();
    let client = tensors[0].client.clone();
    let blank = |&(len, dtype)| TensorIr::uninit(client.create_empty_handle(), [len].into(), dtype);
    let outputs: Vec<_> = outputs.iter().map(blank).collect();
    let inputs: Vec<_> = tensors.into_iter().map(|tensor| tensor.into_ir()).collect();
    let description = OperationIr::Custom(CustomOpIr::new(name, &inputs, &outputs));
    let operation = OperationFn(move |handles: &mut Handles| {
        let tensors = inputs.iter().map(|input| handles.get_float_tensor::<CubeBackend>(input));
        for (output, tensor) in outputs.iter().zip(work(tensors.collect())) {
            handles.register_float_tensor::<CubeBackend>(&output.id, tensor);
        }
        Ok(())
    });
    client.register(StreamId::current(), description, operation)
}
