//! Gives freed memory back as it comes, while a model is being loaded.

use std::cell::Cell;

use crate::release_freed_memory;

/// So much may be freed before it is given back.
const MOST_KEPT: usize = 16 << 20;

thread_local! {
    /// What this thread has freed since, while it is frugal.
    static KEPT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Does `work`, and keeps little of what this thread frees meanwhile. That is for work whose blocks are
/// followed by others of different sizes, as when floats become codes: kept, they would serve few of those.
pub fn frugally<T>(work: impl FnOnce() -> T) -> T {
    let outer = KEPT.replace(Some(0));
    let result = work();
    KEPT.set(outer);
    release_freed_memory();
    result
}

pub(crate) fn freed(size: usize) {
    let Some(kept) = KEPT.get().map(|kept| kept + size) else { return };
    KEPT.set(Some(if kept < MOST_KEPT { kept } else { 0 }));
    if kept >= MOST_KEPT {
        release_freed_memory();
    }
}
