//! Asking the cache for memory before it is needed.

pub const CACHE_LINE: usize = 64;

/// Asks the L2 cache for the line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    cfg_select! {
        // SAFETY: every x86-64 CPU has SSE, and a prefetch neither reads nor writes, nor faults.
        target_arch = "x86_64" => unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(address.cast());
        },
        // SAFETY: a prefetch neither reads nor writes, nor faults.
        target_arch = "aarch64" => unsafe {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly));
        },
        _ => _ = address,
    }
}

/// Fetches evenly spaced runs of bytes, which are too short and too far apart for the CPU to
/// foresee. It takes a few at a time: a core has only a few dozen misses in flight, and stalls
/// when asked for more.
#[derive(Default)]
pub struct Prefetch {
    first: *const u8,
    bytes: usize,
    pitch: usize,
    runs: usize,
    runs_per_turn: usize,
}

impl Prefetch {
    /// `runs` runs of `bytes` bytes that start `pitch` apart, over `turns` calls of `advance`.
    #[inline]
    pub fn new(first: *const u8, bytes: usize, pitch: usize, runs: usize, turns: usize) -> Self {
        let runs = if bytes == 0 { 0 } else { runs };
        let runs_per_turn = if runs <= turns { 1 } else { runs.div_ceil(turns.max(1)) };
        Self { first, bytes, pitch, runs, runs_per_turn }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        for _ in 0..self.runs_per_turn.min(self.runs) {
            let mut line = self.first.map_addr(|address| address & !(CACHE_LINE - 1));
            while line < self.first.wrapping_add(self.bytes) {
                prefetch(line);
                line = line.wrapping_add(CACHE_LINE);
            }
            self.first = self.first.wrapping_add(self.pitch);
            self.runs -= 1;
        }
    }
}

/// The same for runs that are too long to be asked for at once.
pub struct Lines {
    run: *const u8,
    pitch: usize,
    per_run: usize,
    /// Those of the present run that have been asked for.
    done: usize,
    left: usize,
}

impl Lines {
    /// `runs` runs of `bytes` bytes that start `pitch` apart.
    #[inline]
    pub fn new(first: *const u8, bytes: usize, pitch: usize, runs: usize) -> Self {
        let per_run = (first.addr() % CACHE_LINE + bytes).div_ceil(CACHE_LINE);
        Self { run: first, pitch, per_run, done: 0, left: runs * per_run }
    }

    pub fn len(&self) -> usize {
        self.left
    }

    #[inline(always)]
    pub fn fetch(&mut self, count: usize) {
        for _ in 0..count.min(self.left) {
            prefetch(self.run.wrapping_add(self.done * CACHE_LINE));
            (self.done, self.left) = (self.done + 1, self.left - 1);
            if self.done == self.per_run {
                (self.run, self.done) = (self.run.wrapping_add(self.pitch), 0);
            }
        }
    }
}
