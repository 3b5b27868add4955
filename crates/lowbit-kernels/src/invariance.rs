//! Linear layers whose result for a row does not depend on the other rows.
//!
//! Every other operation has that property anyway. Products choose their kernel, and so the order
//! of their sums, by shape.

use std::cell::Cell;

thread_local! {
    static IS_ON: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` with products that give a row the same bits in any batch. It applies to the
/// operations that this thread starts, and their last bits may differ from those outside it.
///
/// That holds by construction on Flex and on CubeCL's software devices. A GPU's library is always
/// given the same shape, and must treat all rows alike. There, the outliers of a
/// [`frozen_linear`](crate::frozen_linear) are the exception: the length of their sum follows the
/// whole batch.
pub fn batch_invariant<R>(body: impl FnOnce() -> R) -> R {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            IS_ON.set(self.0);
        }
    }

    let _restore = Restore(IS_ON.replace(true));
    body()
}

pub(crate) fn is_batch_invariant() -> bool {
    IS_ON.get()
}
