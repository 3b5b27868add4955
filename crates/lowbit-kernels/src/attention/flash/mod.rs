//! Attention in the manner of FlashAttention-2, on `mma.sync`.
//!
//! Each warp owns 16 rows of one head, and the other side of the product streams past it through
//! shared memory. The backward pass is two kernels, one that owns queries and one that owns keys.
//! That computes the scores twice, but needs no atomics, so that every run gives the same bits.

mod kernels;
mod stage;

use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Shape, Tensor};
use cubecl::ir::features::MmaConfig;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::Client;

use super::boundaries::{Extents, extents};
use crate::autodiff::{raw, with_backward};
use crate::cube::{client_of, has_shared_memory, is_software, team_size};
use crate::{Boundaries, Dropout, Reach};

const WARP: usize = 32;
/// The side of the blocks that a warp multiplies.
const BLOCK: usize = 16;
/// A wider head's sums would not fit in registers.
const WIDEST_HEAD: usize = 128;
/// Above this size a head leaves few registers for anything else.
const ROOMY_HEAD: usize = 80;

/// How a warp multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Cores {
    /// `mma.m16n8k16`, from Ampere on.
    Deep,
    /// Two of Turing's `mma.m16n8k8`.
    Shallow,
    /// The same fragments with plain arithmetic, so that a software driver can test the kernels.
    Emulated,
}

/// What the kernels are specialised on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    cores: Cores,
    head_size: usize,
    warps: usize,
    /// Rows that stream through shared memory at a time.
    tile: usize,
    /// Elements per load.
    vector: usize,
}

impl Plan {
    /// `None` where the kernels do not apply.
    pub fn of(qkv: &Tensor<4>) -> Option<Self> {
        let client = client_of(&qkv.device())?;
        let head_size = qkv.dims()[3] / 3;
        let fits = head_size.is_multiple_of(BLOCK) && head_size <= WIDEST_HEAD;
        cores(&client, qkv.dtype()).filter(|_| fits).map(|cores| Self::new(cores, head_size))
    }

    fn new(cores: Cores, head_size: usize) -> Self {
        match cores {
            Cores::Emulated => Self { cores, head_size, warps: 2, tile: BLOCK, vector: 4 },
            _ => {
                let tile = if head_size <= ROOMY_HEAD { 4 * BLOCK } else { 2 * BLOCK };
                Self { cores, head_size, warps: 4, tile, vector: 8 }
            }
        }
    }

    /// The backward kernels hold two sets of scores and more sums, so wide heads get less of a tile.
    fn backward(self) -> Self {
        let most = match self.head_size {
            ..=64 => 4 * BLOCK,
            65..=ROOMY_HEAD => 2 * BLOCK,
            _ => BLOCK,
        };
        Self { tile: self.tile.min(most), ..self }
    }

    /// The rows that a cube owns.
    fn rows(&self) -> usize {
        self.warps * BLOCK
    }

    fn units(&self) -> usize {
        self.warps * WARP
    }
}

fn cores(client: &Client, dtype: DType) -> Option<Cores> {
    let input = match dtype {
        DType::F16 => ElemType::Float(FloatKind::F16),
        DType::BF16 => ElemType::Float(FloatKind::BF16),
        _ => return None,
    };
    if is_software(client) {
        // Four neighbouring units share a row, and reduce it by shuffles.
        return (team_size(client) >= 4 && has_shared_memory(client)).then_some(Cores::Emulated);
    }
    let matmul = &client.features().matmul;
    let has = |k| {
        let cd_type = ElemType::Float(FloatKind::F32);
        let config = MmaConfig { a_type: input, b_type: input, cd_type, m: 16, n: 8, k };
        matmul.mma.contains(&config) && matmul.ldmatrix.contains(&input)
    };
    [(16, Cores::Deep), (8, Cores::Shallow)].into_iter().find(|&(k, _)| has(k)).map(|(_, c)| c)
}

#[backend_extension(Cube, Fusion)]
trait FlashKernels: Backend {
    /// The output, and for each query its largest score and the logarithm of its softmax's sum.
    /// They stay apart: added together, a large score would round the logarithm away.
    #[fusion(meta = |qkv, _, _, _, _| (
        TensorSpec::new(output_shape(&qkv.shape), qkv.dtype),
        TensorSpec::new([2 * queries(&qkv.shape)].into(), DType::F32),
    ))]
    fn attend(
        qkv: FloatTensor<Self>,
        #[extension_type] extents: Extents<Self>,
        reach: Reach,
        dropout: Dropout,
        plan: Plan,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    #[allow(clippy::too_many_arguments)]
    #[fusion(dtype = qkv, shape = qkv)]
    fn attend_gradient(
        qkv: FloatTensor<Self>,
        output: FloatTensor<Self>,
        statistics: FloatTensor<Self>,
        grad: FloatTensor<Self>,
        #[extension_type] extents: Extents<Self>,
        reach: Reach,
        dropout: Dropout,
        plan: Plan,
    ) -> FloatTensor<Self>;
}

fn output_shape(qkv: &Shape) -> Shape {
    [qkv[0], qkv[1], qkv[2], qkv[3] / 3].into()
}

fn queries(qkv: &Shape) -> usize {
    qkv[0] * qkv[1] * qkv[2]
}

pub fn attention(
    qkv: Tensor<4>,
    reach: Reach,
    boundaries: Option<Boundaries>,
    dropout: Dropout,
    plan: Plan,
) -> Tensor<4> {
    let (saved, bounds) = (raw(qkv.clone()), move || extents(boundaries.as_ref()));
    let (output, statistics) = Dispatch::attend(saved.clone(), bounds(), reach, dropout, plan);
    with_backward(Tensor::from_dispatch(output.clone()), [qkv.into_dispatch()], move |grad| {
        let (grad, bounds) = (raw(grad), bounds());
        [Dispatch::attend_gradient(saved, output, statistics, grad, bounds, reach, dropout, plan)]
    })
}
