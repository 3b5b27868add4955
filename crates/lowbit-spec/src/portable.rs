//! What lets one function compile both for the host and, under `#[cube]`, for a device.

#[cfg(feature = "cubecl")]
pub use cubecl::prelude::*;

/// `#[cube]` turns a call of `f` into one of `f::expand`. An operation that Rust and CubeCL spell
/// differently is therefore a host function beside a module of the same name.
macro_rules! portable {
    ($($(#[$doc:meta])* $name:ident($($argument:ident),+: $type:ty) -> $result:ty
        { $($host:tt)+ } $hash:tt $cube:tt { $($device:tt)+ })+) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name($($argument: $type),+) -> $result {
            $($host)+
        }

        #[cfg(feature = "cubecl")]
        #[doc(hidden)]
        pub mod $name {
            use cubecl::prelude::*;
            pub use on_device::expand;

            $hash $cube
            pub fn on_device($($argument: $type),+) -> $result {
                $($device)+
            }
        }
    )+};
}

portable! {
    /// `a * b + c`, rounded once.
    mul_add(a, b, c: f32) -> f32 { a.mul_add(b, c) } #[cube] { fma(a, b, c) }

    /// `a * b + c`, modulo 2³².
    wrapping_mul_add(a, b, c: u32) -> u32 { a.wrapping_mul(b).wrapping_add(c) } #[cube] { a * b + c }

    /// `a + b`, modulo 2³².
    wrapping_add(a, b: u32) -> u32 { a.wrapping_add(b) } #[cube] { a + b }

    /// `a - b`, modulo 2³².
    wrapping_sub(a, b: u32) -> u32 { a.wrapping_sub(b) } #[cube] { a - b }

    /// The integer nearest to `x`, for `x` within ±2²².
    nearest(x: f32) -> i32 {
        // Adding this leaves the integer in the low mantissa bits. A saturating cast is far slower.
        const ROUNDER: f32 = 12_582_912.0;
        (x + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
    } #[cube] {
        // Not the host's trick: a Vulkan driver may regroup the sum, and so round a term of it away.
        f32::round(x) as i32
    }
}
