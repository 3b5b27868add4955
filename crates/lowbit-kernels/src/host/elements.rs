//! What a [`Matrix`](super::Matrix) is made of: floats, or codes that are decoded as they are read.

use burn::tensor::DType;

use super::Floats;

/// Codes of one size that lie back to back.
pub trait Decoder: Sync {
    /// The bits of a code.
    fn bits(&self) -> usize;

    /// The codes, for prefetching.
    fn bytes(&self) -> &[u8];

    /// Fills `out` with the values from `start` on, which are of one row.
    fn decode(&self, start: usize, out: &mut [f32]);
}

#[derive(Clone, Copy)]
pub enum Elements<'a> {
    Floats(Floats<'a>),
    Codes(&'a dyn Decoder),
}

impl<'a> Elements<'a> {
    /// `None` for codes.
    #[inline]
    pub fn dtype(self) -> Option<DType> {
        if let Self::Floats(floats) = self { Some(floats.dtype()) } else { None }
    }

    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        match self {
            Self::Floats(floats) => floats.bytes(),
            Self::Codes(codes) => codes.bytes(),
        }
    }

    /// The whole bytes that `count` of them fill.
    #[inline]
    pub fn size(self, count: usize) -> usize {
        match self {
            Self::Floats(floats) => count * floats.dtype().size(),
            Self::Codes(codes) => count * codes.bits() / 8,
        }
    }

    /// Fills `out` with those from `start` on.
    #[inline]
    pub fn widen(self, start: usize, out: &mut [f32]) {
        match self {
            Self::Floats(floats) => floats.widen(start, out),
            Self::Codes(codes) => codes.decode(start, out),
        }
    }

    /// Asks the cache for `len` floats from `start` on. Decoding is slow enough to need no such help.
    #[inline]
    pub fn prefetch(self, start: usize, len: usize) {
        if let Self::Floats(floats) = self {
            floats.prefetch(start, len);
        }
    }
}
