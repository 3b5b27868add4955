//! Slices of FP32, FP16 or BF16 that are read and written as FP32.

use burn::tensor::DType;
use burn_flex::FlexTensor;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::cpu::{self, Cpu, Kernel};
use super::math::lanes;
use super::{CACHE_LINE, dense, prefetch, vectorized};

pub fn unsupported(dtype: DType) -> ! {
    panic!("lowbit-kernels takes FP32, FP16 and BF16 tensors, not {dtype:?}")
}

/// A type that tensors are stored in, converted a multiple of eight values at a time.
pub trait Float: Pod {
    const DTYPE: DType;

    fn widen<const N: usize>(cpu: impl Cpu, values: &[Self; N]) -> [f32; N];

    /// Rounds to the nearest.
    fn narrow<const N: usize>(cpu: impl Cpu, values: &[f32; N]) -> [Self; N];
}

impl Float for f32 {
    const DTYPE: DType = DType::F32;

    #[inline(always)]
    fn widen<const N: usize>(_: impl Cpu, values: &[Self; N]) -> [f32; N] {
        *values
    }

    #[inline(always)]
    fn narrow<const N: usize>(_: impl Cpu, values: &[f32; N]) -> [Self; N] {
        *values
    }
}

impl Float for f16 {
    const DTYPE: DType = DType::F16;

    #[inline(always)]
    fn widen<const N: usize>(cpu: impl Cpu, values: &[Self; N]) -> [f32; N] {
        cpu.widen(values)
    }

    #[inline(always)]
    fn narrow<const N: usize>(cpu: impl Cpu, values: &[f32; N]) -> [Self; N] {
        cpu.narrow(values)
    }
}

impl Float for bf16 {
    const DTYPE: DType = DType::BF16;

    #[inline(always)]
    fn widen<const N: usize>(_: impl Cpu, values: &[Self; N]) -> [f32; N] {
        lanes(|i| f32::from_bits(u32::from(values[i].to_bits()) << 16))
    }

    #[inline(always)]
    fn narrow<const N: usize>(_: impl Cpu, values: &[f32; N]) -> [Self; N] {
        lanes(|i| Self::from_f32(values[i]))
    }
}

/// The `half` crate converts slices too, but through a call for every eight values, which took an
/// eighth of a training step.
struct Convert<'a, From, To>(&'a [From], &'a mut [To]);

impl<From: Copy, To> Convert<'_, From, To> {
    #[inline(always)]
    fn by_eights(self, eight: impl Fn(&[From; 8]) -> [To; 8], one: impl Fn(From) -> To) {
        let ((inputs, input_tail), (outputs, tail)) = (self.0.as_chunks(), self.1.as_chunks_mut());
        for (output, input) in outputs.iter_mut().zip(inputs) {
            *output = eight(input);
        }
        for (output, &input) in tail.iter_mut().zip(input_tail) {
            *output = one(input);
        }
    }
}

impl Kernel for Convert<'_, f16, f32> {
    fn run(self, cpu: impl Cpu) {
        cpu.run(
            #[inline(always)]
            || self.by_eights(|halves| cpu.widen_eight(halves), f16::to_f32),
        );
    }
}

impl Kernel for Convert<'_, f32, f16> {
    fn run(self, cpu: impl Cpu) {
        cpu.run(
            #[inline(always)]
            || self.by_eights(|floats| cpu.narrow_eight(floats), f16::from_f32),
        );
    }
}

fn dense_range(tensor: &FlexTensor) -> std::ops::Range<usize> {
    let (start, end) = tensor.layout().contiguous_offsets().expect("the tensor was made dense");
    start * tensor.dtype().size()..end * tensor.dtype().size()
}

/// A copy of all of a tensor's elements.
pub fn to_vec(tensor: FlexTensor) -> Vec<f32> {
    let mut values = vec![0.0; tensor.layout().num_elements()];
    Floats::of(&dense(tensor)).widen(0, &mut values);
    values
}

#[derive(Clone, Copy)]
pub struct Floats<'a> {
    bytes: &'a [u8],
    dtype: DType,
}

impl<'a> Floats<'a> {
    /// The elements of a dense tensor.
    pub fn of(tensor: &'a FlexTensor) -> Self {
        Self { bytes: &tensor.bytes()[dense_range(tensor)], dtype: tensor.dtype() }
    }

    pub fn new(bytes: &'a [u8], dtype: DType) -> Self {
        Self { bytes, dtype }
    }

    /// The whole buffer under a view, to be indexed by the view's strides.
    pub fn storage(tensor: &'a FlexTensor) -> Self {
        Self { bytes: tensor.bytes(), dtype: tensor.dtype() }
    }

    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Fills `out` with the elements from `start` on.
    pub fn widen(&self, start: usize, out: &mut [f32]) {
        vectorized(
            #[inline(always)]
            || self.widen_inline(start, out),
        );
    }

    /// The same for code that is [`vectorized`] already.
    #[inline(always)]
    pub fn widen_inline(&self, start: usize, out: &mut [f32]) {
        let size = self.dtype.size();
        let bytes = &self.bytes[start * size..(start + out.len()) * size];
        match self.dtype {
            DType::F32 => out.copy_from_slice(cast_slice(bytes)),
            DType::F16 => cpu::dispatch(Convert::<f16, _>(cast_slice(bytes), out)),
            DType::BF16 => {
                for (out, &bits) in out.iter_mut().zip(cast_slice::<_, u16>(bytes)) {
                    *out = f32::from_bits(u32::from(bits) << 16);
                }
            }
            other => unsupported(other),
        }
    }

    /// Asks the cache for `len` elements from `start` on, if they exist.
    #[inline]
    pub fn prefetch(&self, start: usize, len: usize) {
        let size = self.dtype.size();
        let bytes = self.bytes.get(start * size..(start + len) * size).unwrap_or_default();
        bytes.chunks(CACHE_LINE).for_each(|line| prefetch(line.as_ptr()));
    }
}

pub struct FloatsMut<'a> {
    bytes: &'a mut [u8],
    dtype: DType,
}

impl<'a> FloatsMut<'a> {
    /// The elements of a dense tensor. Flex first copies a buffer that is shared.
    pub fn of(tensor: &'a mut FlexTensor) -> Self {
        let (range, dtype) = (dense_range(tensor), tensor.dtype());
        let bytes: &mut [u8] = match dtype {
            DType::F32 => cast_slice_mut(tensor.storage_mut::<f32>()),
            DType::F16 => cast_slice_mut(tensor.storage_mut::<f16>()),
            DType::BF16 => cast_slice_mut(tensor.storage_mut::<bf16>()),
            other => unsupported(other),
        };
        Self { bytes: &mut bytes[range], dtype }
    }

    pub fn new(bytes: &'a mut [u8], dtype: DType) -> Self {
        Self { bytes, dtype }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub fn into_bytes(self) -> &'a mut [u8] {
        self.bytes
    }

    pub fn chunks(self, length: usize) -> impl Iterator<Item = Self> {
        let dtype = self.dtype;
        self.bytes.chunks_mut(length * dtype.size()).map(move |bytes| Self { bytes, dtype })
    }

    pub fn as_floats(&self) -> Floats<'_> {
        Floats { bytes: self.bytes, dtype: self.dtype }
    }

    pub fn widen(&self, start: usize, out: &mut [f32]) {
        self.as_floats().widen(start, out);
    }

    /// Stores `values` from `start` on, rounded to the nearest.
    pub fn narrow(&mut self, start: usize, values: &[f32]) {
        vectorized(
            #[inline(always)]
            || self.narrow_inline(start, values),
        );
    }

    /// The same for code that is [`vectorized`] already.
    #[inline(always)]
    pub fn narrow_inline(&mut self, start: usize, values: &[f32]) {
        let size = self.dtype.size();
        let bytes = &mut self.bytes[start * size..(start + values.len()) * size];
        match self.dtype {
            DType::F32 => cast_slice_mut(bytes).copy_from_slice(values),
            DType::F16 => cpu::dispatch(Convert::<_, f16>(values, cast_slice_mut(bytes))),
            DType::BF16 => {
                for (out, &value) in cast_slice_mut::<_, bf16>(bytes).iter_mut().zip(values) {
                    *out = bf16::from_f32(value);
                }
            }
            other => unsupported(other),
        }
    }
}
