//! The values that the optimizer's loops take at a time.

use crate::optimizer::layout::GROUP;

pub type Group<T> = [T; GROUP];

/// Applies `f` to each lane of a group, in a loop that the compiler vectorises.
#[inline(always)]
pub fn lanes<T: Copy + Default>(mut f: impl FnMut(usize) -> T) -> Group<T> {
    let mut group = [T::default(); GROUP];
    for (lane, value) in group.iter_mut().enumerate() {
        *value = f(lane);
    }
    group
}
