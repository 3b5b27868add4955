//! Launches the kernels: a cube for each head's run of rows.

use burn::backend::TensorMetadata;
use burn::tensor::DType;

use super::kernels::{HeadsLaunch, attend_kernel, key_gradient_kernel, query_gradient_kernel};
use super::plan::{Pass, Plan, VECTOR, WARP};
use super::{FlashKernels, output_shape, queries};
use crate::attention::boundaries::Extents;
use crate::attention::reach::cube::sight;
use crate::cube::*;
use crate::random::cube::mask;
use crate::{Dropout, Reach};

fn layout(
    qkv: &CubeTensor,
    extents: &Extents<CubeBackend>,
    reach: Reach,
    plan: Plan,
) -> (Grid, HeadsLaunch) {
    let [samples, positions, heads, _] = qkv.meta.shape().dims();
    let count = CubeCount::new_2d((samples * heads) as u32, positions.div_ceil(plan.rows()) as u32);
    let scale = (plan.head_size as f32).sqrt().recip();
    let sight = sight(reach, extents, heads, positions);
    let heads = HeadsLaunch::new(heads, positions, scale, sight, plan);
    let (dim, address) = (CubeDim::new_1d(plan.units() as u32), qkv.required_address_type());
    (Grid { client: qkv.client.clone(), count, dim, address, warp: WARP }, heads)
}

impl FlashKernels for CubeBackend {
    fn attend(
        qkv: CubeTensor,
        extents: Extents<Self>,
        reach: Reach,
        dropout: Dropout,
        plan: Plan,
    ) -> (CubeTensor, CubeTensor) {
        let qkv = dense(qkv);
        let output = empty(&qkv, output_shape(&qkv.shape()), qkv.dtype);
        let statistics = empty(&qkv, [2 * queries(&qkv.shape())], DType::F32);
        let (grid, heads) = layout(&qkv, &extents, reach, plan);
        launch!(attend_kernel[grid](
            VECTOR,
            buffer(&qkv),
            buffer(&output),
            buffer(&statistics),
            heads,
            mask(dropout),
            element(&qkv),
        ));
        (output, statistics)
    }

    fn attend_gradient(
        qkv: CubeTensor,
        output: CubeTensor,
        statistics: CubeTensor,
        grad: CubeTensor,
        extents: Extents<Self>,
        reach: Reach,
        dropout: Dropout,
        plan: Plan,
    ) -> CubeTensor {
        let [qkv, output, grad] = [qkv, output, grad].map(dense);
        let grad_qkv = empty_like(&qkv, qkv.dtype);
        let summaries = empty(&qkv, [4 * queries(&qkv.shape())], DType::F32);
        let (grid, heads) = layout(&qkv, &extents, reach, plan.for_pass(Pass::Queries));
        launch!(query_gradient_kernel[grid](
            VECTOR,
            buffer(&qkv),
            buffer(&output),
            buffer(&grad),
            buffer(&statistics),
            buffer(&summaries),
            buffer(&grad_qkv),
            heads,
            mask(dropout),
            element(&qkv),
        ));
        for &pass in plan.key_passes() {
            let (grid, heads) = layout(&qkv, &extents, reach, plan.for_pass(pass));
            launch!(key_gradient_kernel[grid](
                VECTOR,
                buffer(&qkv),
                buffer(&grad),
                buffer(&summaries),
                buffer(&grad_qkv),
                heads,
                mask(dropout),
                element(&qkv),
            ));
        }
        grad_qkv
    }
}

#[cfg(all(test, feature = "cuda"))]
pub fn try_on(gpu: &crate::ptx::Gpu) {
    use super::plan::Cores;

    let cores = match gpu.arch {
        ..80 => Cores::Shallow,
        90 => Cores::Grouped,
        _ => Cores::Deep,
    };
    let (plain, near) =
        (Reach::default(), Reach { window: Some(512), alibi: true, ..Default::default() });
    let variants = [
        (64, DType::F16, 0.1, plain, false),
        (64, DType::F16, 0.1, plain, true),
        (80, DType::BF16, 0.0, plain, false),
        (80, DType::BF16, 0.0, plain, true),
        (128, DType::F16, 0.0, near, false),
        (128, DType::F16, 0.0, near, true),
        (256, DType::F16, 0.0, plain, true),
        (256, DType::BF16, 0.1, near, true),
        (192, DType::F16, 0.0, plain, false),
    ];
    for (head_size, dtype, probability, reach, is_packed) in gpu.share(variants) {
        // Turing spills a few registers there, which costs less than to wait for each tile.
        if (gpu.arch, head_size) == (75, 256) && !crate::ptx::may_spill() {
            continue;
        }
        let bounds = || match is_packed {
            true => Extents::Examples(gpu.tensor([2 * 4 * 2048], DType::I32)),
            false => Extents::WholeSamples,
        };
        let dtype = if gpu.arch < 80 { DType::F16 } else { dtype };
        let dropout = Dropout::new(probability, crate::RandomKey::new(0));
        let plan = Plan::new(cores, dtype, head_size, gpu.shared_memory());
        let qkv = gpu.tensor([4, 2048, 12, 3 * head_size], dtype);
        let (output, sums) = CubeBackend::attend(qkv.clone(), bounds(), reach, dropout, plan);
        let grad = output.clone();
        CubeBackend::attend_gradient(qkv, output, sums, grad, bounds(), reach, dropout, plan);
    }
}
