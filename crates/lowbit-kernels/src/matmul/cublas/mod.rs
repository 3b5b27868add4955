//! Products through cuBLASLt, which has tensor-core kernels for every NVIDIA card and needs no
//! tuning. CubeCL's own do not use Hopper's `wgmma`.

mod library;

use std::cell::RefCell;
use std::collections::HashMap;

use burn::tensor::DType;
use burn_cubecl::CubeDevice;

use super::strided::{Matrices, Product};
use crate::cube::{CubeTensor, dense, len};
use crate::cuda::queue::{ask, enqueue};
use crate::cuda::{cublas as lt, is_cuda};
use library::{Addresses, Call, Epilogue, Library, MOST_PLANS};

/// cuBLAS has fewer kernels that also sum an operand, and they can be far slower. So they are for layers
/// with at most so many inputs or outputs, where a pass of its own for the sums is a large part of the cost.
const WIDEST_SUMMING: usize = 1024;
/// What every tensor-core kernel is content with.
const VECTOR_BYTES: u32 = 16;

/// Whether cuBLAS takes the product. It refuses empty matrices.
pub fn serves(lhs: &CubeTensor, rhs: &CubeTensor) -> bool {
    is_cuda(&lhs.client) && lt::library().is_ok() && len(lhs) > 0 && len(rhs) > 0
}

/// Whether cuBLAS can round a product of `operand` to `output`.
pub fn writes(operand: DType, output: DType) -> bool {
    [operand, DType::F32].contains(&output)
}

/// What a call does besides multiplying. All tensors have the output's type.
#[expect(clippy::large_enum_variant, reason = "it is only an argument")]
pub enum Extra {
    None,
    /// Adds one value per column, and a matrix.
    Terms {
        bias: Option<CubeTensor>,
        addend: Option<CubeTensor>,
    },
    /// Adds what the output holds.
    Output,
    /// Fills this with the sum of each row of the left operand, where [`sums_rows`] allows it.
    RowSums(CubeTensor),
}

fn describe(tensor: &CubeTensor) -> Option<Matrices> {
    Matrices::of(tensor.meta.shape(), tensor.meta.strides())
}

/// The tensor itself if BLAS can describe it, or else a copy.
fn described(tensor: CubeTensor) -> (Matrices, CubeTensor) {
    let tensor = if describe(&tensor).is_some() { tensor } else { dense(tensor) };
    (describe(&tensor).expect("a dense tensor is a batch of matrices"), tensor)
}

/// Whether to have a product of these matrices, in their own type, take [`Extra::RowSums`].
pub fn sums_rows(lhs: &CubeTensor, rhs: &CubeTensor) -> bool {
    thread_local! {
        static ANSWERS: RefCell<HashMap<(CubeDevice, Call), bool>> = RefCell::default();
    }
    let ([rows, _], [_, columns]) = (lhs.meta.shape().dims(), rhs.meta.shape().dims());
    let is_aligned = |it: &CubeTensor| {
        it.handle.offset_start.is_none_or(|it| it.is_multiple_of(VECTOR_BYTES.into()))
    };
    let Some((left, right)) = describe(lhs).zip(describe(rhs)) else { return false };
    let suits = left.transposed && !right.transposed && is_aligned(lhs) && is_aligned(rhs);
    if !suits || lhs.dtype == DType::F32 || rows.min(columns) > WIDEST_SUMMING {
        return false;
    }
    let output = Matrices::of(&[rows, columns], &[columns, 1]).expect("it is dense");
    let call = Call {
        product: Product { batches: 1, lhs: left, rhs: right, output },
        types: [lhs.dtype; 2],
        alignments: [VECTOR_BYTES; 5],
        epilogue: Epilogue::RowSums,
    };
    ANSWERS.with_borrow_mut(|answers| {
        if answers.len() >= MOST_PLANS {
            answers.clear();
        }
        let vector = lhs.handle.clone().binding();
        let find = || {
            // A failure shows in the plain product that is taken then.
            ask(lhs, |turn| {
                let vector = turn.address(vector)?;
                Library::with(|library| library.has_kernel(call, vector))
            })
            .unwrap_or(false)
        };
        *answers.entry((lhs.device.clone(), call)).or_insert_with(find)
    })
}

/// Computes `lhs × rhs` into the leading rows of `output`, which must be dense and unshared.
pub fn multiply(lhs: CubeTensor, rhs: CubeTensor, output: CubeTensor, extra: Extra) -> CubeTensor {
    let shape = lhs.meta.shape();
    let (batches, rows) = (shape[..shape.len() - 2].iter().product(), shape[shape.len() - 2]);
    let [(left, lhs), (right, rhs), (whole, output)] = [lhs, rhs, output].map(described);
    assert!(!whole.transposed && rows <= whole.runs, "the product fits the output");
    let product =
        Product { batches, lhs: left, rhs: right, output: Matrices { runs: rows, ..whole } };
    let (epilogue, vector, addend) = match extra {
        Extra::None => (Epilogue::None, None, None),
        Extra::Terms { bias: None, addend } => (Epilogue::None, None, addend.map(dense)),
        Extra::Terms { bias, addend } => (Epilogue::Bias, bias.map(dense), addend.map(dense)),
        Extra::Output => (Epilogue::None, None, Some(output.clone())),
        Extra::RowSums(sums) => (Epilogue::RowSums, Some(sums), None),
    };

    let binding = |tensor: &CubeTensor| tensor.handle.clone().binding();
    let [a, b, d] = [&rhs, &lhs, &output].map(binding);
    let [c, vector] = [addend, vector].map(|tensor| tensor.as_ref().map(binding));
    let types = [lhs.dtype, output.dtype];
    enqueue(&output, move |turn| {
        let (a, b, d) = (turn.address(a)?, turn.address(b)?, turn.address(d)?);
        let [c, vector] = [c, vector].map(|it| it.map(|it| turn.address(it)).transpose());
        let addresses = Addresses { a, b, c: c?, d, vector: vector?.unwrap_or(0) };
        // With row sums, it is the very call that was asked about.
        let most = if epilogue == Epilogue::RowSums { VECTOR_BYTES } else { 256 };
        let all = [a, b, addresses.c.unwrap_or(d), d, addresses.vector];
        let alignments = all.map(|address| 1 << address.trailing_zeros().min(most.ilog2()));
        let call = Call { product, types, alignments, epilogue };
        // SAFETY: the turn holds the buffers, and `product` was derived from their layouts. A dense addend
        // has that of the output.
        Library::with(|library| unsafe { library.run(turn, call, addresses) })
    });
    output
}
