//! Exact products of 8-bit codes on one thread, with the CPU's integer vector instructions.

mod blocks;
mod dot;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

use blocks::Tile;
pub use blocks::{Codes, FEW_ROWS, Kernel};
use dot::{Dot, Portable};

/// The kernels that this CPU can run, the fastest first.
fn available() -> impl Iterator<Item = Box<dyn Kernel>> {
    fn tiled<const ROWS: usize, const VECTORS: usize, const PARTS: usize>(
        cpu: Option<impl Dot<PARTS>>,
    ) -> Option<Box<dyn Kernel>> {
        Some(Box::new(Tile::<_, ROWS, VECTORS, PARTS>(cpu?)))
    }
    // Of 32 or 16 registers, sums take three quarters, or half where operands come in two parts.
    let special = cfg_select! {
        target_arch = "x86_64" => [
            tiled::<6, 4, _>(x86::Avx512Vnni::detect()),
            tiled::<6, 2, _>(x86::AvxVnni::detect()),
            tiled::<4, 4, _>(x86::Avx512::detect()),
            tiled::<4, 2, _>(x86::Avx2::detect()),
        ],
        target_arch = "aarch64" => [tiled::<6, 4, _>(neon::Neon::detect())],
        _ => [],
    };
    special.into_iter().chain([tiled::<6, 2, _>(Some(Portable))]).flatten()
}

/// The kernel for the best instruction set that this CPU has.
pub fn best() -> &'static dyn Kernel {
    static BEST: LazyLock<Box<dyn Kernel>> =
        LazyLock::new(|| available().next().expect("the portable one runs anywhere"));
    BEST.as_ref()
}

/// Whether INT8 products beat FP32 ones on this CPU.
pub fn is_fast() -> bool {
    best().name() != Portable::NAME
}
