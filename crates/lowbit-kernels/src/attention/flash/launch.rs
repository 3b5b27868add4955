//! Launches the kernels: a cube for each head's run of rows.

use burn::backend::TensorMetadata;
use burn::tensor::DType;

use super::kernels::{WorkLaunch, attend_kernel, key_gradient_kernel, query_gradient_kernel};
use super::plan::{Pass, Plan, VECTOR, WARP};
use super::turn::turn;
use super::{FlashKernels, output_shape, queries};
use crate::attention::Setup;
use crate::attention::boundaries::Extents;
use crate::attention::reach::cube::sight;
use crate::attention::scoring::cube::cap;
use crate::cube::*;
use crate::optional::Optional;
use crate::random::cube::mask;
use crate::rotary::cube::rotate_keys;

fn layout(
    qkv: &CubeTensor,
    extents: &Extents<CubeBackend>,
    Setup { heads, scoring, reach, .. }: Setup,
    plan: Plan,
) -> (Grid, WorkLaunch) {
    let [samples, positions, _] = qkv.meta.shape().dims();
    let owns_queries = matches!(plan.pass, Pass::Output | Pass::Queries);
    let owners = if owns_queries { heads.queries() } else { heads.keys() };
    let count =
        CubeCount::new_2d((samples * owners) as u32, positions.div_ceil(plan.rows()) as u32);
    let sight = sight(reach, extents, heads.queries(), positions);
    let work = WorkLaunch::new(positions, scoring.scale, cap(scoring), sight, heads, plan);
    let (dim, address) = (CubeDim::new_1d(plan.units() as u32), qkv.required_address_type());
    (Grid { client: qkv.client.clone(), count, dim, address, warp: WARP }, work)
}

/// The rows of the rotary table from one sample's to the next one's.
fn sample_rows(qkv: &CubeTensor, extents: &Extents<CubeBackend>) -> usize {
    if matches!(extents, Extents::Examples(_)) { qkv.meta.shape()[1] } else { 0 }
}

impl FlashKernels for CubeBackend {
    fn attend(
        qkv: CubeTensor,
        extents: Extents<Self>,
        table: Optional<Self>,
        (setup, plan): (Setup, Plan),
    ) -> (CubeTensor, CubeTensor, CubeTensor) {
        let (table, sample_rows) = (table.get(), sample_rows(&qkv, &extents));
        let [samples, positions, _] = qkv.meta.shape().dims();
        let period = positions.max(samples * sample_rows);
        let turn_keys = |qkv, table| rotate_keys(qkv, table, setup.heads, period);
        let qkv = dense(table.iter().cloned().fold(qkv, turn_keys));
        let output = empty(&qkv, output_shape(&qkv.shape(), setup.heads), qkv.dtype);
        let statistics = empty(&qkv, [2 * queries(&qkv.shape(), setup.heads)], DType::F32);
        let (grid, work) = layout(&qkv, &extents, setup, plan);
        launch!(attend_kernel[grid](
            VECTOR,
            buffer(&qkv),
            buffer(&output),
            buffer(&statistics),
            turn(table, sample_rows),
            work,
            mask(setup.dropout),
            element(&qkv),
        ));
        (qkv, output, statistics)
    }

    fn attend_gradient(
        qkv: CubeTensor,
        output: CubeTensor,
        statistics: CubeTensor,
        grad: CubeTensor,
        extents: Extents<Self>,
        table: Optional<Self>,
        (setup, plan): (Setup, Plan),
    ) -> CubeTensor {
        let (table, sample_rows) = (table.get(), sample_rows(&qkv, &extents));
        let [qkv, output, grad] = [qkv, output, grad].map(dense);
        let grad_qkv = empty_like(&qkv, qkv.dtype);
        let summaries = empty(&qkv, [4 * queries(&qkv.shape(), setup.heads)], DType::F32);
        let (grid, work) = layout(&qkv, &extents, setup, plan.for_pass(Pass::Queries));
        launch!(query_gradient_kernel[grid](
            VECTOR,
            buffer(&qkv),
            buffer(&output),
            buffer(&grad),
            buffer(&statistics),
            buffer(&summaries),
            buffer(&grad_qkv),
            turn(table.clone(), sample_rows),
            work,
            mask(setup.dropout),
            element(&qkv),
        ));
        for &pass in plan.key_passes() {
            let (grid, work) = layout(&qkv, &extents, setup, plan.for_pass(pass));
            launch!(key_gradient_kernel[grid](
                VECTOR,
                buffer(&qkv),
                buffer(&grad),
                buffer(&summaries),
                buffer(&grad_qkv),
                turn(table.clone(), sample_rows),
                work,
                mask(setup.dropout),
                element(&qkv),
            ));
        }
        grad_qkv
    }
}

#[cfg(all(test, feature = "cuda"))]
pub fn try_on(gpu: &crate::ptx::Gpu) {
    use super::plan::Cores;
    use crate::{Dropout, Heads, RandomKey, Reach, Scoring};

    let cores = match gpu.arch {
        ..80 => Cores::Shallow,
        90 => Cores::Grouped,
        _ => Cores::Deep,
    };
    let (plain, near) =
        (Reach::default(), Reach { window: Some(512), alibi: true, ..Default::default() });
    let windowed = Reach { alibi: false, ..near };
    // The size of a head, how many of the 12 have keys, and the cap come first.
    let variants = [
        (64, 12, None, DType::F16, 0.1, plain, false),
        (64, 12, None, DType::F16, 0.1, plain, true),
        (64, 4, None, DType::BF16, 0.0, plain, true),
        (80, 12, None, DType::BF16, 0.0, plain, true),
        (128, 3, None, DType::BF16, 0.0, windowed, false),
        (128, 12, None, DType::F16, 0.0, near, true),
        (256, 12, None, DType::F16, 0.0, plain, true),
        (256, 12, None, DType::BF16, 0.1, near, true),
        (192, 12, None, DType::F16, 0.0, plain, false),
        (256, 6, Some(50.0), DType::BF16, 0.0, windowed, true),
    ];
    for (head_size, keys, cap, dtype, probability, reach, is_packed) in gpu.share(variants) {
        // Turing spills a few registers there, which costs less than to wait for each tile.
        if (gpu.arch, head_size) == (75, 256) && !crate::ptx::may_spill() {
            continue;
        }
        let bounds = || match is_packed {
            true => Extents::Examples(gpu.tensor([2 * 4 * 2048], DType::I32)),
            false => Extents::WholeSamples,
        };
        let dtype = if gpu.arch < 80 { DType::F16 } else { dtype };
        let (heads, scoring) = (Heads::new(12, keys, head_size), Scoring { scale: 0.1, cap });
        let dropout = Dropout::new(probability, RandomKey::new(0));
        let setup = Setup { heads, scoring, reach, dropout };
        let plan = Plan::new(cores, dtype, head_size, gpu.shared_memory());
        let qkv = gpu.tensor([4, 2048, heads.width()], dtype);
        let table = || match super::can_turn(head_size, setup) {
            true => Optional::Present(gpu.tensor([4 * 2048, head_size], DType::F32)),
            false => Optional::Absent,
        };
        let (qkv, output, sums) = CubeBackend::attend(qkv, bounds(), table(), (setup, plan));
        let grad = output.clone();
        CubeBackend::attend_gradient(qkv, output, sums, grad, bounds(), table(), (setup, plan));
    }
}
