//! The most memory in use on a CubeCL device, which its pool does not keep track of.
//!
//! While [watching](watch), each output that a kernel of this crate allocates is followed by a
//! reading of the pool. A reading waits for the launch queue, so watch only what is to be measured.
//! There is one mark for the whole process.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

static WATCHING: AtomicBool = AtomicBool::new(false);
static MARK: AtomicU64 = AtomicU64::new(0);

/// Starts or stops the readings.
pub fn watch(on: bool) {
    WATCHING.store(on, Relaxed);
}

/// The highest reading since the last call, in bytes; 0 if there was none. Operations that are
/// still queued have not been read: `Device::memory_pool_usage` drains them.
pub fn take() -> u64 {
    MARK.swap(0, Relaxed)
}

#[cfg(feature = "cubecl")]
pub(crate) fn record(client: &cubecl::prelude::Client) {
    if WATCHING.load(Relaxed) {
        let usage = client.memory_report(cubecl::MemoryScope::Device).usage();
        MARK.fetch_max(usage.bytes_in_use, Relaxed);
    }
}
