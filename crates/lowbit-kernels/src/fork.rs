//! A tensor that is used twice, as a residual stream is by its branch and by the sum after it.
//!
//! Burn adds its two gradients in a pass of their own, and on Flex with one core. Here the operation
//! that makes the first is handed the second, and adds it as it writes.

use std::sync::mpsc::{Receiver, channel};

use burn::tensor::Tensor;

use crate::autodiff::{is_tracked, with_partial_backward};

/// The gradient that reaches an operation's input by going around that operation.
#[derive(Default)]
pub(crate) struct Skipped(Option<Receiver<Tensor<2>>>);

impl Skipped {
    /// For the operation's backward pass.
    pub fn take(self) -> Option<Tensor<2>> {
        self.0?.try_recv().ok()
    }
}

/// `operation(x)`, and `x` for its other use. A backward pass that reaches the second must reach the first.
pub(crate) fn fork(
    x: Tensor<2>,
    operation: impl FnOnce(Tensor<2>, Skipped) -> Tensor<2>,
) -> (Tensor<2>, Tensor<2>) {
    if !is_tracked(&x) {
        return (operation(x.clone(), Skipped::default()), x);
    }
    let ((skip, skipped), values) = (channel(), x.clone().inner());
    let output = operation(x, Skipped(Some(skipped)));
    // As a function of the output, it goes backward before the operation does.
    let same = with_partial_backward(values, [output.clone().into_dispatch()], move |grad| {
        skip.send(grad).expect("the operation is yet to go backward");
        [None]
    });
    (output, same)
}
