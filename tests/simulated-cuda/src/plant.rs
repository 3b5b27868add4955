//! Faults that `SIMULATED_CUDA_PLANT` puts into a sound program, to show that its tests would see them.

use std::sync::{LazyLock, OnceLock};

use crate::ptx::{Operand, Statement};

#[derive(Clone, Copy, PartialEq)]
pub enum Plant {
    /// Each kernel lacks its last barrier.
    MissingBarrier,
    /// The second and third registers of each left operand of `mma` change places.
    SwappedFragment,
    /// The first `cuStreamWaitEvent` is left out.
    MissingWait,
    /// The last rank's card hangs before one of its collectives, and the others' cards in that.
    HungCard,
}

/// How many collectives end well under [`Plant::HungCard`].
pub const COLLECTIVES_BEFORE_HANG: u64 = 60;
/// The number of the first event that will never be reached, once a card hangs.
pub static HANG: OnceLock<usize> = OnceLock::new();

pub static PLANT: LazyLock<Option<Plant>> = LazyLock::new(|| {
    std::env::var("SIMULATED_CUDA_PLANT").ok().map(|name| match name.as_str() {
        "missing-barrier" => Plant::MissingBarrier,
        "swapped-fragment" => Plant::SwappedFragment,
        "missing-wait" => Plant::MissingWait,
        "hung-card" => Plant::HungCard,
        _ => panic!("SIMULATED_CUDA_PLANT names no fault that can be planted: `{name}`"),
    })
});

/// What a host does when it waits for a card.
pub fn wait_out_any_hang() {
    while HANG.get().is_some() {
        std::thread::park();
    }
}

pub fn plant_in(body: &mut [Statement]) {
    let mut statements = body.iter_mut();
    match *PLANT {
        Some(Plant::MissingBarrier) => {
            if let Some(barrier) = statements.rfind(|it| it.opcode == "bar.sync") {
                (barrier.opcode, barrier.operands) = ("membar.cta", Vec::new());
            }
        }
        Some(Plant::SwappedFragment) => {
            for product in statements.filter(|it| it.opcode.starts_with("mma.")) {
                if let Operand::Vector(left) = &mut product.operands[1]
                    && left.len() == 4
                {
                    left.swap(1, 2);
                }
            }
        }
        _ => {}
    }
}
