use burn::backend::ops::FloatTensorOps;
use burn::tensor::DType;
use burn_cubecl::ops::numeric::zeros_client;

use super::ReduceKernels;
use crate::cube::*;

/// Terms that one unit adds up in a row. Longer runs would lose precision, and leave a GPU idle.
const BAND: usize = 32;
/// Tensors whose squares one launch sums. Each has a copy of the loop, so on a software device,
/// where compiling costs more than launching, they are few.
fn group_size(client: &Client) -> usize {
    // The sums take a binding, and CubeCL one or two for the scalars.
    let bindings = (client.properties().hardware.max_bindings as usize).saturating_sub(3);
    bindings.clamp(1, if is_software(client) { 4 } else { 32 })
}

/// One unit per vector of each band, so that neighbouring units read neighbouring elements.
#[cube(launch, address_type = "dynamic")]
fn band_sums_kernel<X: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    mut sums: LinearViewMut<'_, Floats<N>>,
    rows: usize,
    vectors: usize,
    #[define(X)] _type: ElemType,
) {
    if !sums.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let first = ABSOLUTE_POS / vectors * BAND;
    let mut sum = Floats::<N>::new(0.0f32);
    for row in first..min(rows, first + BAND) {
        sum += widen(x.read(row * vectors + ABSOLUTE_POS % vectors));
    }
    sums.write(ABSOLUTE_POS, sum);
}

/// One warp per vector of the few rows that are left.
#[cube(launch, address_type = "dynamic")]
fn column_totals_kernel<X: Float, O: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    mut totals: LinearViewMut<'_, Vector<O, N>>,
    rows: usize,
    #[comptime] warp: usize,
    #[define(X, O)] _types: [ElemType; 2],
) {
    let vector = ABSOLUTE_POS / warp;
    if !totals.is_in_bounds(vector) {
        terminate!();
    }
    let mut sum = Floats::<N>::new(0.0f32);
    for row in range_stepped(ABSOLUTE_POS % warp, rows, warp) {
        sum += widen(x.read(row * totals.shape() + vector));
    }
    #[unroll]
    for element in 0..N::value() {
        sum.insert(element, warp_sum::<f32>(sum.extract(element), warp));
    }
    if ABSOLUTE_POS.is_multiple_of(warp) {
        totals.write(vector, Vector::cast_from(sum));
    }
}

/// One warp per run, of all the group's tensors in turn. `ends` counts the runs up to the end of
/// each. `sums` has a row for each run, and these tensors' columns start at `first_column`.
#[cube(launch, address_type = "dynamic")]
fn run_squares_kernel<X: Float, N: Size>(
    group: Sequence<Box<[Vector<X, N>]>>,
    lengths: Sequence<usize>,
    ends: Sequence<usize>,
    sums: &mut [f32],
    first_column: usize,
    columns: usize,
    #[comptime] size: usize,
    #[comptime] warp: usize,
    #[define(X)] _type: ElemType,
) {
    let (mut member, mut run) = (0usize.runtime(), ABSOLUTE_POS / warp);
    #[unroll]
    for index in 0..size {
        let end = *ends.index(index);
        member = select(ABSOLUTE_POS / warp >= end, index + 1, member);
        run = select(ABSOLUTE_POS / warp >= end, ABSOLUTE_POS / warp - end, run);
    }
    if member == size {
        terminate!();
    }
    let mut sum = 0.0f32;
    let (first, end) = (run * BAND * warp + ABSOLUTE_POS % warp, (run + 1) * BAND * warp);
    #[unroll]
    for index in 0..size {
        if index == member {
            for i in range_stepped(first, min(*lengths.index(index), end), warp) {
                let values = widen(group.index(index)[i]);
                sum += total(values * values);
            }
        }
    }
    let whole = warp_sum::<f32>(sum, warp);
    if ABSOLUTE_POS.is_multiple_of(warp) {
        sums[run * columns + first_column + member] = whole;
    }
}

impl ReduceKernels for CubeBackend {
    fn sum_columns(x: CubeTensor, dtype: DType) -> CubeTensor {
        let ([rows, columns], width) = (x.meta.shape().dims(), vector_width(&[&x]));
        if rows > BAND * warp_size(&x.client) {
            let sums = empty(&x, [rows.div_ceil(BAND), columns], DType::F32);
            let grid = Grid::units(len(&sums) / width, &[&x, &sums]);
            launch!(band_sums_kernel[grid](
                width,
                view(&x),
                view(&sums),
                rows,
                columns / width,
                element(&x),
            ));
            return Self::sum_columns(sums, dtype);
        }
        let totals = empty(&x, [columns], dtype);
        let grid = Grid::warps(columns / width, &[&x]);
        launch!(column_totals_kernel[grid](
            width,
            view(&x),
            view(&totals),
            rows,
            grid.warp,
            [element(&x), element(&totals)],
        ));
        totals
    }
}

pub fn sum_squares(tensors: Vec<CubeTensor>) -> CubeTensor {
    let (warp, widest) = (warp_size(&tensors[0].client), widest_vector(&tensors[0].client));
    let width = |x: &CubeTensor| if len(x).is_multiple_of(widest) { widest } else { 1 };
    let runs = |x: &CubeTensor| (len(x) / width(x)).div_ceil(BAND * warp);
    let shape = [tensors.iter().map(runs).fold(1, usize::max), tensors.len()];
    // Made flat, since CUDA would pad its rows.
    let flat = [shape[0] * shape[1]].into();
    let (client, device) = (tensors[0].client.clone(), tensors[0].device.clone());
    let sums = zeros_client(client, device, flat, DType::F32);
    let alike = tensors.chunk_by(|a, b| (a.dtype, width(a)) == (b.dtype, width(b)));
    let (size, mut first_column) = (group_size(&sums.client), 0);
    for group in alike.flat_map(|alike| alike.chunks(size)) {
        let group: Vec<_> = group.iter().cloned().map(dense).collect();
        let (mut buffers, mut lengths, mut ends) =
            (SequenceArg::new(), SequenceArg::new(), SequenceArg::new());
        // Every group is filled up with tensors of no runs, so that one kernel serves all.
        let mut end = 0;
        for (place, x) in (0..size).zip(group.iter().cycle()) {
            end += if place < group.len() { runs(x) } else { 0 };
            buffers.push(buffer(x));
            lengths.push(len(x) / width(x));
            ends.push(end);
        }
        let mut grid = Grid::warps(end, &group.iter().collect::<Vec<_>>());
        grid.address = grid.address.max(sums.required_address_type());
        launch!(run_squares_kernel[grid](
            width(&group[0]),
            buffers,
            lengths,
            ends,
            buffer(&sums),
            first_column,
            tensors.len(),
            size,
            warp,
            element(&group[0]),
        ));
        first_column += group.len();
    }
    CubeBackend::sum_columns(CubeBackend::float_reshape(sums, shape.into()), DType::F32)
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    CubeBackend::sum_columns(gpu.floats([8192, 768]), gpu.dtype);
    sum_squares(vec![gpu.floats([8192, 768]), gpu.floats([768])]);
});
