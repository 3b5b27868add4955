use burn::tensor::DType;

use super::CrossEntropyKernels;
use crate::cube::*;

#[cube(launch, address_type = "dynamic")]
fn cross_entropy_kernel<O: Float>(
    logits: LinearView<'_, f32>,
    targets: LinearView<'_, i32>,
    mut losses: LinearViewMut<'_, f32>,
    mut grad: LinearViewMut<'_, O>,
    classes: usize,
    gain: f32,
    // An argument, since some shader languages have no NaN literal.
    nan: f32,
    #[comptime] team: usize,
    #[define(O)] _type: ElemType,
) {
    let row = ABSOLUTE_POS / team;
    if !targets.is_in_bounds(row) {
        terminate!();
    }
    let start = row * classes;
    let target = targets.read(row) as usize;
    let (max, sum) = max_and_exp_sum(&logits, start, classes, 1.0f32, team);
    for class in range_stepped(ABSOLUTE_POS % team, classes, team) {
        let scaled = f32::exp(logits.read(start + class) - max) * (gain / sum);
        grad.write(start + class, O::cast_from(select(class == target, scaled - gain, scaled)));
    }
    if ABSOLUTE_POS.is_multiple_of(team) {
        let mut loss = nan;
        if target < classes {
            loss = (max - logits.read(start + target)) + f32::ln(sum);
        }
        losses.write(row, loss);
    }
}

impl CrossEntropyKernels for CubeBackend {
    fn cross_entropy_rows(
        logits: CubeTensor,
        targets: CubeTensor,
        gain: f32,
        dtype: DType,
    ) -> (CubeTensor, CubeTensor) {
        let (losses, grad) = (empty_like(&targets, DType::F32), empty_like(&logits, dtype));
        let grid = Grid::teams(len(&targets), &[&logits, &grad]);
        cross_entropy_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&logits),
            view(&targets),
            view(&losses),
            view(&grad),
            row_length(&logits),
            gain,
            f32::NAN,
            grid.team,
            element(&grad),
        );
        (losses, grad)
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let (logits, targets) = (gpu.tensor([512, 50304], DType::F32), gpu.tensor([512], DType::I32));
    CubeBackend::cross_entropy_rows(logits, targets, 1.0, gpu.dtype);
});
