//! The allocator of the `neox8` binary and its benchmarks.
//!
//! A step frees and allocates hundreds of megabytes. glibc would map them afresh each time, and the
//! system would fault in and zero every page.

mod counting;
mod frugal;

use std::ffi::c_long;

use libmimalloc_sys::{mi_collect, mi_option_set_default, mi_option_t};

pub use counting::{Allocator, in_use, take_peak};
pub use frugal::frugally;

/// `mi_option_purge_delay`, which the bindings do not name.
const PURGE_DELAY: mi_option_t = 15;
const MINUTE_IN_MS: c_long = 60_000;

/// Has [`Allocator`] keep freed memory for a minute. Its default of a second is shorter than most
/// steps. `MIMALLOC_PURGE_DELAY` overrides both.
///
/// # Safety
/// No other thread may be running: mimalloc reads its options without a lock.
pub unsafe fn keep_memory_between_steps() {
    // SAFETY: the caller's is the only thread.
    unsafe { mi_option_set_default(PURGE_DELAY, MINUTE_IN_MS) }
}

/// Gives the freed memory that [`Allocator`] has kept back to the system now.
pub fn release_freed_memory() {
    // SAFETY: any thread may call this at any time.
    unsafe { mi_collect(true) }
}

#[cfg(test)]
mod tests {
    use libmimalloc_sys::mi_option_get;

    use super::*;

    /// Fails if a release of mimalloc renumbers its options.
    #[test]
    fn the_option_is_the_delay_that_defaults_to_a_second() {
        // SAFETY: nothing in this test binary sets an option.
        assert_eq!(unsafe { mi_option_get(PURGE_DELAY) }, 1000);
    }
}
