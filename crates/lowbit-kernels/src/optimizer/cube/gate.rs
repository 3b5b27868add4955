//! The factor of a [`Gate`](crate::Gate), and how an update takes it.

use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, DispatchTensor, backend_extension};
use burn::tensor::DType;

use crate::cube::*;

/// Each sum is divided by the square of this, so that finite ones have a finite total.
const HEADROOM: f32 = 65536.0;
const EXPONENT: u32 = 0x7f80_0000;

#[backend_extension(Cube, Fusion)]
trait GateKernels: Backend {
    #[fusion(meta = |_, _, _| TensorSpec::new([1].into(), DType::F32))]
    fn gate_factor(squares: FloatTensor<Self>, loss_scale: f32, bound: f32) -> FloatTensor<Self>;
}

pub fn factor(squares: DispatchTensor, loss_scale: f32, bound: f32) -> DispatchTensor {
    Dispatch::gate_factor(squares, loss_scale, bound)
}

/// One warp.
#[cube(launch)]
fn factor_kernel(
    squares: LinearView<'_, f32>,
    factor: &mut [f32],
    loss_scale: f32,
    bound: f32,
    #[comptime] warp: usize,
) {
    let mut sum = 0.0f32;
    let mut overflows = 0u32;
    for index in range_stepped(ABSOLUTE_POS, squares.shape(), warp) {
        let square = squares.read(index);
        // By its bits: a shader's compiler may take it that no float is a NaN.
        overflows += u32::cast_from(u32::reinterpret(square) & EXPONENT == EXPONENT);
        sum += square * comptime![HEADROOM.powi(-2)];
    }
    let norm = f32::sqrt(warp_sum::<f32>(sum, warp)) * HEADROOM / loss_scale;
    let is_sound = warp_sum::<u32>(overflows, warp) == 0;
    if ABSOLUTE_POS == 0 {
        let excess = select(norm + 1e-6f32 > bound, (norm + 1e-6f32) / bound, 1.0f32);
        factor[0] = select(is_sound, 1.0f32 / loss_scale / excess, -1.0f32);
    }
}

/// What gradients are multiplied by: `own` times the gate's factor. Also whether the gate is shut.
#[cube]
pub fn through(gate: &ComptimeOption<Box<[f32]>>, own: f32) -> (f32, bool) {
    let mut factor = 1.0f32;
    #[comptime]
    if let ComptimeOption::Some(gate) = gate {
        factor = gate[0];
    }
    (own * factor, factor < 0.0f32)
}

impl GateKernels for CubeBackend {
    fn gate_factor(squares: CubeTensor, loss_scale: f32, bound: f32) -> CubeTensor {
        let (factor, warp) = (empty(&squares, [1], DType::F32), warp_size(&squares.client));
        let (count, dim) = (CubeCount::new_single(), CubeDim::new_1d(warp as u32));
        let (squares, output) = (view(&squares), buffer(&factor));
        factor_kernel::launch(&factor.client, count, dim, squares, output, loss_scale, bound, warp);
        factor
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    CubeBackend::gate_factor(gpu.tensor([148], DType::F32), 1024.0, 1.0);
});
