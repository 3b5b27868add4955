//! A group of processes, and the operations that it offers.

use std::fmt::Debug;

use burn::tensor::{DType, Device, Tensor};

use crate::{Flat, padded};

/// An operation on one flat tensor from each rank. All have the same length and type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// Each rank gets the sum.
    Sum,
    /// The sum is cut into equal shards, and each rank gets its own. The length must allow that.
    SumPart,
    /// Each rank gets all the tensors, end to end, with every bit as it was: codes travel as floats.
    Gather,
}

impl Collective {
    /// The length of what each of `ranks` gets for `len` elements.
    ///
    /// # Panics
    /// If that is no whole number.
    pub fn output_len(self, len: usize, ranks: usize) -> usize {
        match self {
            Self::Sum => len,
            Self::SumPart => {
                assert!(len.is_multiple_of(ranks), "{len} elements make no {ranks} equal parts");
                len / ranks
            }
            Self::Gather => len * ranks,
        }
    }
}

/// Waits for operations that have started, and returns their results in order.
pub type Pending = Box<dyn FnOnce() -> Vec<Tensor<1>> + Send + Sync>;

/// A group of processes, as one of them sees it. All must make the same calls in the same order,
/// and all get the same bits.
///
/// No call returns an error. As in MPI, a group that has lost a member ends its processes.
pub trait Ranks: Debug + Send + Sync {
    /// This process's place in the group, from 0.
    fn rank(&self) -> usize;

    /// How many processes it has.
    fn size(&self) -> usize;

    /// Starts `operation` on each tensor of `bucket`, and returns without waiting. The tensors are
    /// outside autodiff, on one device, and not empty.
    fn start(&self, operation: Collective, bucket: Vec<Tensor<1>>) -> Pending;

    /// Every rank's bytes from the host, in the order of the ranks. Their lengths may differ.
    fn exchange(&self, bytes: Vec<u8>) -> Vec<Vec<u8>>;
}

impl dyn Ranks + '_ {
    /// The sum of `x` over the ranks. Not differentiable.
    pub fn sum<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        let shape = x.shape();
        self.run(Collective::Sum, x).reshape(shape)
    }

    /// Every rank's `x`, flat and end to end. Not differentiable.
    pub fn gather<const D: usize>(&self, x: Tensor<D>) -> Tensor<1> {
        self.run(Collective::Gather, x)
    }

    /// In a group of two, gives the other rank any tensor that is `sent`, and returns any of theirs on
    /// `device`. Two that cross may differ in shape, but not in type. Not differentiable.
    ///
    /// It is a gather, since a link carries both ways at once, and so needs nothing more of a backend.
    pub fn swap<const D: usize>(
        &self,
        sent: Option<Tensor<D>>,
        device: &Device,
    ) -> Option<Tensor<D>> {
        const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
        assert_eq!(self.size(), 2, "a swap is between two ranks");
        let describe = |x: &Tensor<D>| {
            let kind =
                TYPES.iter().position(|&it| it == x.dtype()).expect("it is FP32, FP16 or BF16");
            x.dims().into_iter().chain([kind]).flat_map(|it| (it as u64).to_le_bytes()).collect()
        };
        let read = |bytes: Vec<u8>| {
            let numbers = bytes.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it) as usize);
            let mut dims: Vec<_> = numbers.collect();
            Some((TYPES[dims.pop()?], dims))
        };
        let forms = self.exchange(sent.as_ref().map(describe).unwrap_or_default());
        let mut forms: Vec<_> = forms.into_iter().map(read).collect();
        let lengths = forms.iter().flatten().map(|(dtype, dims)| (dims.iter().product(), *dtype));
        let (len, dtype) = lengths.max_by_key(|&(len, _): &(usize, _)| len)?;
        let own = match sent {
            Some(x) => padded(x.inner().reshape([-1]), len),
            None => Tensor::zeros([len], (&device.clone().inner(), dtype)),
        };
        let (both, other) = (Flat::from(self.gather(own)), 1 - self.rank());
        let (_, dims) = forms.swap_remove(other)?;
        let count = dims.iter().product();
        Some(both.cut(other * len..other * len + count, count).into_values(dims))
    }

    /// The sums of numbers on the host.
    pub fn sum_numbers(&self, numbers: &[f64]) -> Vec<f64> {
        let mut sums = vec![0.0; numbers.len()];
        for bytes in self.exchange(numbers.iter().flat_map(|it| it.to_le_bytes()).collect()) {
            assert_eq!(bytes.len(), size_of_val(numbers), "every rank has as many numbers");
            for (sum, &number) in sums.iter_mut().zip(bytes.as_chunks().0) {
                *sum += f64::from_le_bytes(number);
            }
        }
        sums
    }

    fn run<const D: usize>(&self, operation: Collective, x: Tensor<D>) -> Tensor<1> {
        let len = x.shape().num_elements();
        self.start(operation, vec![x.inner().reshape([len])])().remove(0)
    }
}

/// The group of one process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Alone;

impl Ranks for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn start(&self, _: Collective, bucket: Vec<Tensor<1>>) -> Pending {
        Box::new(|| bucket)
    }

    fn exchange(&self, bytes: Vec<u8>) -> Vec<Vec<u8>> {
        vec![bytes]
    }
}
