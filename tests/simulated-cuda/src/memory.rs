//! A device's memory, which knows which of its bytes were ever written.

use std::ops::Range;

use crate::Outcome;

/// Allocations lie this many address bits apart, and no address is used twice. So a stray or stale
/// pointer hits nothing.
const SPACING: u32 = 37;
const DEVICE_SHIFT: u32 = 57;

struct Allocation {
    bytes: Vec<u8>,
    written: Vec<bool>,
}

/// A set of addresses.
#[derive(Default)]
pub struct Ranges {
    ranges: Vec<Range<u64>>,
    /// How many there were after the last [`Self::merge`].
    merged: usize,
}

impl Ranges {
    fn add(&mut self, start: u64, len: usize) {
        let end = start + len as u64;
        match self.ranges.last_mut() {
            Some(last) if (last.start..=last.end).contains(&start) => last.end = last.end.max(end),
            _ => self.ranges.push(start..end),
        }
        if self.ranges.len() > 2 * self.merged + 4096 {
            self.merge();
        }
    }

    fn merge(&mut self) {
        self.ranges.sort_unstable_by_key(|range| range.start);
        self.ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            kept.end = if touches { kept.end.max(next.end) } else { kept.end };
            touches
        });
        self.merged = self.ranges.len();
    }

    pub fn bytes(&self) -> u64 {
        self.ranges.iter().map(|range| range.end - range.start).sum()
    }

    /// An address that is in both. They must be merged.
    pub fn common(&self, other: &Self) -> Option<u64> {
        self.ranges.iter().find_map(|range| {
            let next = other.ranges.partition_point(|it| it.end <= range.start);
            let found = other.ranges.get(next).filter(|it| it.start < range.end)?;
            Some(found.start.max(range.start))
        })
    }
}

/// The memory that one launch, copy or call touched.
#[derive(Default)]
pub struct Footprint {
    pub read: Ranges,
    pub written: Ranges,
}

pub struct Memory {
    first: u64,
    allocations: Vec<Option<Allocation>>,
    pub free: usize,
    footprint: Footprint,
}

impl Memory {
    pub fn new(device: usize, capacity: usize) -> Self {
        let first = (device as u64 + 1) << DEVICE_SHIFT;
        Self { first, allocations: Vec::new(), free: capacity, footprint: Footprint::default() }
    }

    /// `None` if the device is full.
    pub fn allocate(&mut self, size: usize) -> Option<u64> {
        self.free = self.free.checked_sub(size)?;
        let address = self.first + ((self.allocations.len() as u64) << SPACING);
        self.allocations
            .push(Some(Allocation { bytes: vec![0; size], written: vec![false; size] }));
        Some(address)
    }

    pub fn release(&mut self, address: u64) -> Outcome {
        let (allocation, range) = self.find(address, 0)?;
        require!(range.start == 0, "{address:#x} is not where its allocation starts");
        self.free += allocation.bytes.len();
        self.allocations[((address - self.first) >> SPACING) as usize] = None;
        Ok(())
    }

    fn find(&mut self, address: u64, len: usize) -> Outcome<(&mut Allocation, Range<usize>)> {
        let place = address.wrapping_sub(self.first);
        let (index, start) = ((place >> SPACING) as usize, (place % (1 << SPACING)) as usize);
        match self.allocations.get_mut(index) {
            Some(Some(it)) if start + len <= it.bytes.len() => Ok((it, start..start + len)),
            _ => Err(format!("{len} bytes at {address:#x} are out of bounds")),
        }
    }

    pub fn read(&mut self, address: u64, len: usize) -> Outcome<&[u8]> {
        self.footprint.read.add(address, len);
        let (allocation, range) = self.find(address, len)?;
        let is_written = allocation.written[range.clone()].iter().fold(true, |all, it| all & it);
        require!(is_written, "it reads {len} bytes at {address:#x}, and some were never written");
        Ok(&allocation.bytes[range])
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Outcome {
        self.footprint.written.add(address, bytes.len());
        let (allocation, range) = self.find(address, bytes.len())?;
        allocation.written[range.clone()].fill(true);
        allocation.bytes[range].copy_from_slice(bytes);
        Ok(())
    }

    /// Leaves bytes that nothing may read, as a library does in its workspace.
    pub fn spoil(&mut self, address: u64, len: usize) -> Outcome {
        self.footprint.written.add(address, len);
        let (allocation, range) = self.find(address, len)?;
        allocation.written[range].fill(false);
        Ok(())
    }

    /// Bytes that were never written, such as a row's padding, are still so where they arrive.
    pub fn copy(&mut self, to: u64, from: u64, len: usize) -> Outcome {
        require!(to.abs_diff(from) >= len as u64, "the source and the target overlap");
        self.footprint.read.add(from, len);
        let (source, range) = self.find(from, len)?;
        let (bytes, written) =
            (source.bytes[range.clone()].to_vec(), source.written[range].to_vec());
        self.write(to, &bytes)?;
        let (target, range) = self.find(to, len)?;
        target.written[range].copy_from_slice(&written);
        Ok(())
    }

    /// What was touched since the last call.
    pub fn take_footprint(&mut self) -> Footprint {
        self.footprint.read.merge();
        self.footprint.written.merge();
        std::mem::take(&mut self.footprint)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_written_bytes_of_a_live_allocation_can_be_read() {
        let mut memory = Memory::new(0, 24);
        let [first, second] = [8, 16].map(|size| memory.allocate(size).unwrap());
        assert_eq!(memory.allocate(1), None);
        memory.write(first, &[1, 2, 3, 4]).unwrap();
        memory.copy(second, first, 8).unwrap();
        assert_eq!(memory.read(second + 1, 3).unwrap(), [2, 3, 4]);
        assert!(memory.read(second + 1, 4).unwrap_err().contains("never written"));
        assert!(memory.write(first + 5, &[0; 4]).unwrap_err().contains("out of bounds"));
        assert!(Memory::new(1, 24).read(first, 1).unwrap_err().contains("out of bounds"));
        memory.release(first).unwrap();
        assert!(memory.read(first, 1).unwrap_err().contains("out of bounds"));
    }
}
