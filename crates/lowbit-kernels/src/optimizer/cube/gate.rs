//! The factor of a [`Gate`](crate::Gate), and how an update takes it.

use burn::tensor::DType;

use crate::autodiff::raw;
use crate::cube::*;
use crate::fusion::{Fused, register};

type Flat = burn::tensor::Tensor<1>;

/// Each sum is divided by the square of this, so that finite ones have a finite total.
const HEADROOM: f32 = 65536.0;
const EXPONENT: u32 = 0x7f80_0000;

pub fn factor(squares: &Flat, loss_scale: f32, bound: f32, least: f32) -> Flat {
    let (inputs, outputs) = (vec![raw(squares.clone())], vec![([1].into(), DType::F32)]);
    let work = move |inputs: Vec<_>| vec![launch(&inputs[0], loss_scale, bound, least)];
    Flat::from_primitive::<Fused>(register("gate_factor", inputs, outputs, work).remove(0))
}

/// One warp.
#[cube(launch)]
fn factor_kernel(
    squares: LinearView<'_, f32>,
    factor: &mut [f32],
    loss_scale: f32,
    bound: f32,
    least: f32,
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
    let norm = select(norm < least, least, norm);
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

fn launch(squares: &CubeTensor, loss_scale: f32, bound: f32, least: f32) -> CubeTensor {
    let (factor, warp) = (empty(squares, [1], DType::F32), warp_size(&squares.client));
    let (count, dim) = (CubeCount::new_single(), CubeDim::new_1d(warp as u32));
    let (squares, output) = (view(squares), buffer(&factor));
    factor_kernel::launch(
        &factor.client,
        count,
        dim,
        squares,
        output,
        loss_scale,
        bound,
        least,
        warp,
    );
    factor
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    launch(&gpu.tensor([148], DType::F32), 1024.0, 1.0, 0.0);
});
