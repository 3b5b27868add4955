//! Between a whole tensor and the shards that tensor parallelism makes of it.

use burn::tensor::{DType, TensorData};
use lowbit_kernels::{BLOCK_SIZE, Grain, Layout, Ranks};
use lowbit_spec::{BLOCK_SIZES, Split, StateFormat};

use super::{assemble, extract};

/// The shard of `whole` that is this process's among `ranks`.
pub fn take_shard(whole: &TensorData, split: &Split, ranks: &dyn Ranks) -> TensorData {
    let (shape, dtype) = (split.shard_shape(whole.shape(), ranks.size()), whole.dtype());
    let runs = split.runs(&shape, ranks.rank(), ranks.size());
    let len = shape.iter().product::<usize>() * dtype.size();
    let shard = extract(whole.as_bytes(), &runs, plain(dtype), len);
    TensorData::from_bytes_vec(shard, shape, dtype)
}

/// The whole, from the `shard` that each of `ranks` gives. Only the first of them gets it.
pub fn join_shards(shard: &TensorData, split: &Split, ranks: &dyn Ranks) -> Option<TensorData> {
    let (shape, dtype) = (split.shard_shape(shard.shape(), 1), shard.dtype());
    let runs = |rank| split.runs(&shape, rank, ranks.size());
    assemble(ranks, shard, runs, plain(dtype), (ranks.rank() == 0).then(|| shape.clone()))
}

/// `layout`, with blocks so small that none lies across two of `shards`, or with 32-bit state if no
/// block is. Quantised state then moves between ranks as it is, and is never rounded again.
pub fn suit_shards(layout: Layout, split: &Split, shape: &[usize], shards: usize) -> Layout {
    let inner: usize = shape[split.axis + 1..].iter().product();
    let zeros = split.segments.iter().map(|extent| (extent / shards * inner).trailing_zeros());
    let block_size = 1 << zeros.fold(layout.block_size.ilog2(), u32::min);
    if shards == 1 || layout.state == StateFormat::Float32 {
        layout
    } else if BLOCK_SIZES.contains(&block_size) {
        Layout { block_size, ..layout }
    } else {
        Layout { state: StateFormat::Float32, block_size: BLOCK_SIZE, ..layout }
    }
}

pub(super) fn plain(dtype: DType) -> Grain {
    Grain { planes: 1, elements: 1, bytes: dtype.size() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{AdamWConfig, LowbitConfig};

    #[test]
    fn blocks_shrink_until_none_is_cut() {
        let layout =
            LowbitConfig::new(AdamWConfig::new()).settings_of("", &[768, 768]).unwrap().layout;
        let suited = |axis, shards| {
            let split = Split { axis, segments: vec![768] };
            let suited = suit_shards(layout, &split, &[768, 768], shards);
            (suited.state.bits(), suited.block_size)
        };
        assert_eq!([suited(0, 4), suited(1, 1), suited(1, 3)], [(8, 256); 3]);
        assert_eq!([suited(1, 2), suited(1, 8), suited(1, 16)], [(8, 128), (8, 32), (32, 256)]);
    }
}
