//! mimalloc, with a count of the bytes in use. Resident memory cannot give that: it includes what
//! the allocator keeps for later.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use mimalloc::MiMalloc;

use crate::frugal;

/// Smaller blocks go uncounted. They are no tensors to speak of, and there are so many that threads
/// would fight over the counter.
const SMALLEST: usize = 1024;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

/// mimalloc, counted for [`in_use`] and [`take_peak`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Allocator;

/// The bytes in blocks of 1 KiB or more that are allocated now. It stays 0 in a program with
/// another global allocator.
pub fn in_use() -> u64 {
    IN_USE.load(Relaxed) as u64
}

/// The most that has been [in use](in_use) since the last call.
pub fn take_peak() -> u64 {
    PEAK.swap(IN_USE.load(Relaxed), Relaxed) as u64
}

fn gained(block: *mut u8, size: usize) -> *mut u8 {
    if size >= SMALLEST && !block.is_null() {
        PEAK.fetch_max(IN_USE.fetch_add(size, Relaxed) + size, Relaxed);
    }
    block
}

fn lost(size: usize) {
    if size >= SMALLEST {
        IN_USE.fetch_sub(size, Relaxed);
    }
}

// SAFETY: every call goes to mimalloc unchanged, and counting neither allocates nor unwinds.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are mimalloc's conditions.
        gained(unsafe { MiMalloc.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        gained(unsafe { MiMalloc.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        lost(layout.size());
        // SAFETY: as above.
        unsafe { MiMalloc.dealloc(block, layout) };
        if layout.size() >= SMALLEST {
            frugal::freed(layout.size());
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        let moved = unsafe { MiMalloc.realloc(block, layout, size) };
        if !moved.is_null() {
            lost(layout.size());
        }
        gained(moved, size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_outlives_its_blocks_until_it_is_taken() {
        let bytes = |size| Layout::from_size_align(size, 8).unwrap();
        // SAFETY: each block is freed once, with the size that it has by then.
        unsafe {
            let grown = Allocator.realloc(Allocator.alloc(bytes(8)), bytes(8), 5000);
            Allocator.dealloc(Allocator.alloc_zeroed(bytes(3000)), bytes(3000));
            assert_eq!([in_use(), take_peak(), take_peak()], [5000, 8000, 5000]);
            Allocator.dealloc(grown, bytes(5000));
        }
        assert_eq!(in_use(), 0);
    }
}
