//! What every product shares, and the kernel for few rows or no tensor cores.

use burn::tensor::DType;

use super::encode::Words;
use crate::cube::*;

/// What a sum is multiplied by, and what is added to it.
pub struct Terms {
    pub scales: [CubeTensor; 2],
    pub bias: Option<CubeTensor>,
    pub addend: Option<CubeTensor>,
}

#[derive(CubeLaunch, CubeType)]
pub struct Rescale<B: Float> {
    left: Box<[f32]>,
    right: Box<[f32]>,
    bias: ComptimeOption<Box<[B]>>,
    addend: ComptimeOption<Box<[f32]>>,
    narrow_addend: ComptimeOption<Box<[B]>>,
}

#[derive(CubeLaunch, CubeType)]
pub struct Product<B: Float> {
    pub lhs: Box<[Words]>,
    pub rhs: Box<[Words]>,
    rescale: ComptimeOption<Rescale<B>>,
    pub rows: usize,
    pub columns: usize,
    /// In each row of either operand.
    pub vectors: usize,
}

#[cube]
impl<B: Float> Product<B> {
    /// The result that an exact `sum` comes to.
    pub fn finish<O: Numeric>(&self, sum: i32, row: usize, column: usize) -> O {
        #[comptime]
        match &self.rescale {
            ComptimeOption::Some(rescale) => {
                // One scale at a time: their product may leave FP32's range.
                let mut value = f32::cast_from(sum) * rescale.left[row] * rescale.right[column];
                #[comptime]
                if let ComptimeOption::Some(addend) = &rescale.addend {
                    value += addend[row * self.columns + column];
                }
                #[comptime]
                if let ComptimeOption::Some(addend) = &rescale.narrow_addend {
                    value += f32::cast_from(addend[row * self.columns + column]);
                }
                #[comptime]
                if let ComptimeOption::Some(bias) = &rescale.bias {
                    value += f32::cast_from(bias[column]);
                }
                O::cast_from(value)
            }
            ComptimeOption::None => O::cast_from(sum),
        }
    }
}

/// One warp per result. Those of one column are neighbours, so that they share its weights.
#[cube(launch, address_type = "dynamic")]
fn dots_kernel<B: Float, O: Numeric>(
    product: Product<B>,
    output: &mut [O],
    #[comptime] warp: usize,
    #[define(B, O)] _types: [ElemType; 2],
) {
    let (row, column) = (ABSOLUTE_POS / warp % product.rows, ABSOLUTE_POS / warp / product.rows);
    if column >= product.columns {
        terminate!();
    }
    let mut sum = 0i32;
    for vector in range_stepped(ABSOLUTE_POS % warp, product.vectors, warp) {
        let left = product.lhs[row * product.vectors + vector];
        let right = product.rhs[column * product.vectors + vector];
        #[unroll]
        for word in 0..4usize {
            sum = dp4a(left.extract(word), right.extract(word), sum);
        }
    }
    let total = warp_sum::<i32>(sum, warp);
    if ABSOLUTE_POS.is_multiple_of(warp) {
        output[row * product.columns + column] = product.finish::<O>(total, row, column);
    }
}

/// A product's dense operands, with the tensor that it fills.
pub struct Task {
    operands: [CubeTensor; 2],
    terms: Option<Terms>,
    pub output: CubeTensor,
}

impl Task {
    /// `lhs × rhsᵀ` as a tensor of `dtype`, which without `terms` is `I32`.
    pub fn new(operands: [CubeTensor; 2], terms: Option<Terms>, dtype: DType) -> Self {
        let shape = operands.each_ref().map(|operand| operand.meta.shape()[0]);
        let output = empty(&operands[0], shape, dtype);
        Self { operands: operands.map(dense), terms, output }
    }

    pub fn tensors(&self) -> [&CubeTensor; 3] {
        [&self.output, &self.operands[0], &self.operands[1]]
    }

    /// Those of the bias or else the addend, and of the output.
    pub fn types(&self) -> [ElemType; 2] {
        let bias =
            self.terms.as_ref().and_then(|terms| terms.bias.as_ref().or(terms.addend.as_ref()));
        [bias.map_or(f32::elem_type_native(), element), element(&self.output)]
    }

    pub fn argument<B: Float>(&self) -> ProductLaunch<B> {
        let flat = |tensor: &CubeTensor| buffer(&dense(tensor.clone()));
        let rescale = self.terms.as_ref().map(|Terms { scales: [left, right], bias, addend }| {
            let of_width = |is_wide| {
                addend.as_ref().filter(|it| (it.dtype == DType::F32) == is_wide).map(flat)
            };
            RescaleLaunch::new(
                flat(left),
                flat(right),
                bias.as_ref().map(flat).into(),
                of_width(true).into(),
                of_width(false).into(),
            )
        });
        let ([lhs, rhs], [rows, columns]) = (&self.operands, self.output.meta.shape().dims());
        ProductLaunch::new(flat(lhs), flat(rhs), rescale.into(), rows, columns, row_length(lhs) / 4)
    }
}

pub fn launch(task: &Task) {
    let grid = Grid::warps(len(&task.output), &task.tensors());
    launch!(dots_kernel[grid](task.argument(), buffer(&task.output), grid.warp, task.types()));
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| super::try_on(gpu, None));
