//! A simulated NVIDIA card, for tests. This one library stands in for `libcuda`, `libcublasLt` and
//! `libnccl`, and interprets the PTX that it is given. docs/testing.md says how to use it.
//!
//! It follows NVIDIA's documents, and knows nothing of the kernels that it runs. Work is done at the
//! call that queues it, and `order` checks that no other order was allowed. What a card would get
//! wrong in silence, or only at times, ends the process here: a returned error could be swallowed.

/// Returns a [`Fault`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+));
        }
    };
}

mod api;
mod card;
mod counts;
mod device;
mod memory;
mod number;
mod order;
mod plant;
mod ptx;

/// What the program did that the documents forbid, or that is not simulated.
type Fault = String;
type Outcome<T = ()> = Result<T, Fault>;
