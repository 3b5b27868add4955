//! What lets one function compile both for the host and, under `#[cube]`, for a device.
//!
//! `#[cube]` turns a call of `f` into one of `f::expand`. Each operation here that Rust and CubeCL
//! spell differently is therefore a host function beside a module of the same name.

#[cfg(feature = "cubecl")]
pub use cubecl::prelude::*;

/// `a * b + c`, rounded once.
#[inline(always)]
pub fn mul_add(a: f32, b: f32, c: f32) -> f32 {
    a.mul_add(b, c)
}

/// The integer nearest to `x`, for `x` within ±2²².
#[inline(always)]
pub fn nearest(x: f32) -> i32 {
    // Adding this leaves the integer in the low mantissa bits. A saturating cast is far slower.
    const ROUNDER: f32 = 12_582_912.0;
    (x + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// `a * b + c`, modulo 2³².
#[inline(always)]
pub fn wrapping_mul_add(a: u32, b: u32, c: u32) -> u32 {
    a.wrapping_mul(b).wrapping_add(c)
}

/// `a + b`, modulo 2³².
#[inline(always)]
pub fn wrapping_add(a: u32, b: u32) -> u32 {
    a.wrapping_add(b)
}

/// `a - b`, modulo 2³².
#[inline(always)]
pub fn wrapping_sub(a: u32, b: u32) -> u32 {
    a.wrapping_sub(b)
}

#[cfg(feature = "cubecl")]
pub mod mul_add {
    use cubecl::prelude::*;
    pub use on_device::expand;

    #[cube]
    pub fn on_device(a: f32, b: f32, c: f32) -> f32 {
        fma(a, b, c)
    }
}

#[cfg(feature = "cubecl")]
pub mod wrapping_mul_add {
    use cubecl::prelude::*;
    pub use on_device::expand;

    #[cube]
    pub fn on_device(a: u32, b: u32, c: u32) -> u32 {
        a * b + c
    }
}

#[cfg(feature = "cubecl")]
pub mod wrapping_add {
    use cubecl::prelude::*;
    pub use on_device::expand;

    #[cube]
    pub fn on_device(a: u32, b: u32) -> u32 {
        a + b
    }
}

#[cfg(feature = "cubecl")]
pub mod wrapping_sub {
    use cubecl::prelude::*;
    pub use on_device::expand;

    #[cube]
    pub fn on_device(a: u32, b: u32) -> u32 {
        a - b
    }
}

#[cfg(feature = "cubecl")]
pub mod nearest {
    use cubecl::prelude::*;
    pub use on_device::expand;

    /// Not the host's trick: a Vulkan driver may regroup the sum, and so round a term of it away.
    #[cube]
    pub fn on_device(x: f32) -> i32 {
        f32::round(x) as i32
    }
}
