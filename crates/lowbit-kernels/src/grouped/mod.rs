//! Grouped-query attention's keys and values, handed to each head that shares them.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{Shape, Tensor};

use crate::autodiff::{raw, with_backward};

/// The heads of a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Groups {
    queries: usize,
    /// As many heads of values too.
    keys: usize,
    size: usize,
}

impl Groups {
    /// The queries that share a key.
    fn sharing(self) -> usize {
        self.queries / self.keys
    }

    fn grouped(self, other: &Shape) -> Shape {
        [other[0], (self.queries + 2 * self.keys) * self.size].into()
    }

    fn by_head(self, other: &Shape) -> Shape {
        [other[0], 3 * self.queries * self.size].into()
    }
}

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait GroupedKernels: Backend {
    #[fusion(dtype = qkv, shape = groups.by_head(qkv))]
    fn spread_groups(qkv: FloatTensor<Self>, groups: Groups) -> FloatTensor<Self>;

    #[fusion(dtype = grad, shape = groups.grouped(grad))]
    fn sum_groups(grad: FloatTensor<Self>, groups: Groups) -> FloatTensor<Self>;
}

/// Reorders rows of all queries, then all keys, then all values, into each head's query, key and
/// value side by side. Neighbouring heads get copies of one key and value, whose gradients are
/// summed in FP32.
pub fn ungroup_heads(qkv: Tensor<2>, heads: usize, kv_heads: usize) -> Tensor<2> {
    let (width, all) = (qkv.dims()[1], heads + 2 * kv_heads);
    assert!(kv_heads > 0 && heads.is_multiple_of(kv_heads), "each key has as many queries");
    assert!(width > 0 && width.is_multiple_of(all), "{width} columns are not {all} heads");
    let groups = Groups { queries: heads, keys: kv_heads, size: width / all };
    let output = Tensor::from_dispatch(Dispatch::spread_groups(raw(qkv.clone()), groups));
    with_backward(output, [qkv.into_dispatch()], move |grad| {
        [Dispatch::sum_groups(raw(grad), groups)]
    })
}
