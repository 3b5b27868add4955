//! Hand-written backward passes, as closures over ordinary tensors.

use std::fmt;
use std::sync::{Arc, Mutex};

use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, Backend, BackendTensor, Dispatch, DispatchKindConversion, DispatchTensor, Flex,
    TensorMetadata, backend_extension,
};
use burn::tensor::{Tensor, kind::Basic};
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn_autodiff::ops::{Backward, Ops, OpsKind};

/// The most inputs that one operation may have.
const SLOTS: usize = 4;

type BackwardFn = dyn FnOnce(DispatchTensor) -> Vec<Option<DispatchTensor>> + Send;

/// Burn wants a cloneable state, but runs it once; taking the closure out lets it free, or
/// overwrite, what it saved.
#[derive(Clone)]
struct BackwardPass(Arc<Mutex<Option<Box<BackwardFn>>>>);

impl fmt::Debug for BackwardPass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BackwardPass")
    }
}

#[backend_extension(Flex, Autodiff, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait CustomGradient: Backend {
    #[fusion(default)]
    fn attach_backward(
        output: FloatTensor<Self>,
        _first: FloatTensor<Self>,
        _second: FloatTensor<Self>,
        _third: FloatTensor<Self>,
        _fourth: FloatTensor<Self>,
        _pass: BackwardPass,
    ) -> FloatTensor<Self> {
        output
    }
}

impl CustomGradient for Flex {}

#[cfg(feature = "cubecl")]
impl CustomGradient for burn_cubecl::CubeBackend {}

#[derive(Debug)]
struct RunClosure;

impl<B: Backend> Backward<B, SLOTS> for RunClosure
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = BackwardPass;

    fn backward(
        self,
        ops: Ops<BackwardPass, SLOTS>,
        grads: &mut burn_autodiff::grads::Gradients,
        _checkpointer: &mut Checkpointer,
    ) {
        let pass = ops.state.0.lock().ok().and_then(|mut pass| pass.take());
        let pass = pass.expect("Burn runs each backward step once");
        // The rank is only a type here: nothing below looks at it.
        let grad = Tensor::<1>::from_primitive::<B>(grads.consume::<B>(&ops.node));
        for (parent, grad) in ops.parents.into_iter().zip(pass(grad.into_dispatch())) {
            if let Some((parent, grad)) = parent.zip(grad) {
                let grad = Tensor::<1>::from_dispatch(grad).try_into_primitive::<B>();
                grads.register::<B>(parent.id, grad.expect("gradients stay on their backend"));
            }
        }
    }
}

impl<B: Backend, C: CheckpointStrategy> CustomGradient for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn attach_backward(
        output: FloatTensor<Self>,
        first: FloatTensor<Self>,
        second: FloatTensor<Self>,
        third: FloatTensor<Self>,
        fourth: FloatTensor<Self>,
        pass: BackwardPass,
    ) -> FloatTensor<Self> {
        let parents = [first.node(), second.node(), third.node(), fourth.node()];
        let prepared = <RunClosure as Backward<B, SLOTS>>::prepare::<C>(RunClosure, parents);
        match prepared.compute_bound().stateful() {
            OpsKind::Tracked(op) => op.finish(pass, output.into_primitive()),
            OpsKind::UnTracked(op) => op.finish(output.into_primitive()),
        }
    }
}

/// A tensor as a kernel takes it: outside autodiff, and with its rank erased.
pub(crate) fn raw<const D: usize, K>(tensor: Tensor<D, K>) -> DispatchTensor
where
    K: Basic + burn::tensor::kind::Autodiff,
{
    tensor.inner().into_dispatch()
}

/// A [`raw`] tensor, of floats or of integers, as the backend `B` holds it.
pub(crate) fn primitive<B, T>(tensor: DispatchTensor) -> T
where
    B: Backend<FloatTensorPrimitive = T, IntTensorPrimitive = T>,
    DispatchTensor: DispatchKindConversion<B>,
{
    match DispatchTensor::try_into_backend(tensor).expect("this backend has kernels") {
        BackendTensor::Float(tensor) | BackendTensor::Int(tensor) => tensor,
        _ => panic!("a kernel takes floats or integers"),
    }
}

/// Undoes [`primitive`].
pub(crate) fn dispatched<B, T: TensorMetadata>(tensor: T) -> DispatchTensor
where
    B: Backend<FloatTensorPrimitive = T, IntTensorPrimitive = T>,
    DispatchTensor: DispatchKindConversion<B>,
{
    let kind = if tensor.dtype().is_float() { BackendTensor::Float } else { BackendTensor::Int };
    DispatchTensor::from_backend(kind(tensor))
}

/// Whether a gradient is wanted for `tensor`.
pub(crate) fn is_tracked<const D: usize>(tensor: &Tensor<D>) -> bool {
    tensor.is_autodiff() && tensor.is_tracked()
}

/// The values of `x`, and an input for [`with_backward`] that gets its gradient but does not hold those
/// values, so that a kernel can overwrite them. It holds `stand_in`, which may be any floats.
pub(crate) fn release<const D: usize, const E: usize>(
    x: Tensor<D>,
    stand_in: Tensor<E>,
) -> (DispatchTensor, DispatchTensor) {
    (
        raw(x.clone()),
        with_backward(stand_in, [x.into_dispatch()], |grad| [raw(grad)]).into_dispatch(),
    )
}

/// Records that `output`, computed outside autodiff, is a function of `inputs`.
///
/// `backward` maps the output's gradient to the inputs' gradients, in their order. It is dropped
/// at once, with all that it holds, when no input is tracked.
pub(crate) fn with_backward<const D: usize, const N: usize>(
    output: Tensor<D>,
    inputs: [DispatchTensor; N],
    backward: impl FnOnce(Tensor<D>) -> [DispatchTensor; N] + Send + 'static,
) -> Tensor<D> {
    with_partial_backward(output, inputs, |grad| backward(grad).map(Some))
}

/// The same, where `backward` leaves out the gradients that are zero or not wanted.
pub(crate) fn with_partial_backward<const D: usize, const N: usize>(
    output: Tensor<D>,
    inputs: [DispatchTensor; N],
    backward: impl FnOnce(Tensor<D>) -> [Option<DispatchTensor>; N] + Send + 'static,
) -> Tensor<D> {
    const { assert!(N <= SLOTS) };
    let output = output.into_dispatch();
    let mut inputs = inputs.into_iter();
    // The output is untracked, so in a spare slot it gets no gradient.
    let [first, second, third, fourth] =
        [(); SLOTS].map(|()| inputs.next().unwrap_or(output.clone()));
    let pass = move |grad| backward(Tensor::from_dispatch(grad)).into();
    let pass = BackwardPass(Arc::new(Mutex::new(Some(Box::new(pass)))));
    Tensor::from_dispatch(Dispatch::attach_backward(output, first, second, third, fourth, pass))
}
