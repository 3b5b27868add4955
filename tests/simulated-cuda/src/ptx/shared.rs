//! A block's shared memory. Two threads that meet in a byte, which either writes, need a barrier
//! between them.

use std::ops::Range;

use crate::Outcome;
use crate::card::{MOST_THREADS, WARP};

#[derive(Clone, Copy, Default)]
struct Access {
    thread: u32,
    /// How many barriers came before it.
    time: u32,
}

#[derive(Clone, Copy, Default)]
struct History {
    write: Access,
    /// Two readers are enough: a writer can be only one of them.
    reads: [Access; 2],
}

#[derive(Default)]
struct Barriers {
    now: u32,
    block_start: u32,
    block: u32,
    warps: [u32; MOST_THREADS as usize / WARP],
}

impl Barriers {
    fn is_before(&self, access: Access, thread: u32) -> bool {
        let warp = thread as usize / WARP;
        access.time < self.block
            || access.thread == thread
            || (access.thread as usize / WARP == warp && access.time < self.warps[warp])
    }
}

pub struct Shared {
    bytes: Vec<u8>,
    histories: Vec<History>,
    barriers: Barriers,
}

fn race(verb: &str, offset: usize, other: Access, deed: &str) -> String {
    let other = other.thread;
    format!("it {verb} shared memory at {offset}, with no barrier since thread {other} {deed} it")
}

impl Shared {
    pub fn new(size: usize) -> Self {
        let (bytes, histories) = (vec![0; size], vec![History::default(); size]);
        Self { bytes, histories, barriers: Barriers::default() }
    }

    pub fn start_block(&mut self) {
        self.block_barrier();
        self.barriers.block_start = self.barriers.now;
    }

    pub fn block_barrier(&mut self) {
        self.barriers.now += 1;
        self.barriers.block = self.barriers.now;
    }

    pub fn warp_barrier(&mut self, warp: usize) {
        self.barriers.now += 1;
        self.barriers.warps[warp] = self.barriers.now;
    }

    fn range(&self, offset: usize, len: usize) -> Outcome<Range<usize>> {
        let size = self.bytes.len();
        require!(
            offset + len <= size,
            "{offset} is out of bounds of {size} bytes of shared memory"
        );
        Ok(offset..offset + len)
    }

    pub fn read(&mut self, thread: usize, offset: usize, len: usize) -> Outcome<&[u8]> {
        let (range, barriers, thread) = (self.range(offset, len)?, &self.barriers, thread as u32);
        for History { write, reads } in &mut self.histories[range.clone()] {
            let is_written = write.time >= barriers.block_start;
            require!(is_written, "it reads shared memory at {offset}, which was never written");
            require!(
                barriers.is_before(*write, thread),
                "{}",
                race("reads", offset, *write, "wrote")
            );
            let slot = usize::from(!barriers.is_before(reads[0], thread));
            reads[slot] = Access { thread, time: barriers.now };
        }
        Ok(&self.bytes[range])
    }

    pub fn write(&mut self, thread: usize, offset: usize, bytes: &[u8]) -> Outcome {
        let (range, thread) = (self.range(offset, bytes.len())?, thread as u32);
        // Whichever of two writers of one value wins, the value is the same.
        let (barriers, changes) = (&self.barriers, self.bytes[range.clone()] != *bytes);
        for History { write, reads } in &mut self.histories[range.clone()] {
            let is_safe = !changes || barriers.is_before(*write, thread);
            require!(is_safe, "{}", race("writes", offset, *write, "wrote"));
            if let Some(&read) = reads.iter().find(|&&read| !barriers.is_before(read, thread)) {
                return Err(race("writes", offset, read, "read"));
            }
            *write = Access { thread, time: barriers.now };
        }
        self.bytes[range].copy_from_slice(bytes);
        Ok(())
    }
}
