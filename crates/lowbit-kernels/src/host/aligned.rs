//! A thread's scratch memory, for vector loads.

use super::CACHE_LINE;

/// Values that start on a cache line.
#[derive(Default)]
pub struct Aligned<T>(Vec<T>);

impl<T: Copy + Default> Aligned<T> {
    /// What they hold is left over from earlier calls.
    pub fn get(&mut self, len: usize) -> &mut [T] {
        if self.0.len() < len + CACHE_LINE {
            self.0.resize(len + CACHE_LINE, T::default());
        }
        let skip = self.skip();
        &mut self.0[skip..][..len]
    }

    /// The same again, if nothing longer has been asked for since.
    pub fn as_slice(&self, len: usize) -> &[T] {
        &self.0[self.skip()..][..len]
    }

    fn skip(&self) -> usize {
        self.0.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>()
    }
}
