//! The driver's allocations and copies.

use std::ffi::c_void;
use std::slice;

use super::{Out, Status, call};
use crate::Outcome;
use crate::device::{Device, Handle};

const OUT_OF_MEMORY: Status = 2;
const HOST: u32 = 1;
const DEVICE: u32 = 2;

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    call("cuMemGetInfo", || {
        let device = Device::current()?;
        Ok((free.write(device.memory.free), total.write(device.card.memory)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, size: usize) -> Status {
    let mut made = None;
    call("cuMemAlloc", || {
        require!(size > 0, "an allocation cannot be empty");
        let mut device = Device::current()?;
        device.require_no_capture()?;
        made = device.memory.allocate(size).map(|it| address.write(it));
        Ok(())
    });
    made.map_or(OUT_OF_MEMORY, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    call("cuMemFree", || {
        let mut device = Device::current()?;
        let end = device.order.end_of_all();
        device.host_waits(&end)?;
        device.memory.release(address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(pointer: Out<*mut c_void>, size: usize) -> Status {
    call("cuMemAllocHost", || Device::current()?.require_no_capture());
    // SAFETY: this only allocates.
    let made = unsafe { libc::aligned_alloc(4096, size.next_multiple_of(4096)) };
    if pointer.write(made).is_null() { OUT_OF_MEMORY } else { 0 }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemFreeHost(pointer: *mut c_void) -> Status {
    // SAFETY: the caller got it from `cuMemAllocHost`.
    unsafe { libc::free(pointer) };
    0
}

/// One end of a `CUDA_MEMCPY2D`.
#[derive(Clone, Copy)]
#[repr(C)]
struct End {
    x: usize,
    y: usize,
    kind: u32,
    host: *mut u8,
    device: u64,
    array: usize,
    pitch: usize,
}

impl End {
    fn host(host: *mut u8, pitch: usize) -> Self {
        Self { x: 0, y: 0, kind: HOST, host, device: 0, array: 0, pitch }
    }

    fn device(device: u64, pitch: usize) -> Self {
        Self { kind: DEVICE, device, ..Self::host(std::ptr::null_mut(), pitch) }
    }

    /// Where a row starts, if this is on the host and if it is on the device.
    fn row(&self, row: usize) -> (*mut u8, u64) {
        let offset = (self.y + row) * self.pitch + self.x;
        (self.host.wrapping_add(offset), self.device + offset as u64)
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Rows {
    from: End,
    to: End,
    width: usize,
    height: usize,
}

// SAFETY: as for the driver, the caller keeps the host's rows for as long as a copy or its graph may run.
unsafe impl Send for Rows {}
// SAFETY: the same.
unsafe impl Sync for Rows {}

impl Rows {
    /// # Safety
    /// An end on the host must have all its rows.
    unsafe fn copy(&self, device: &mut Device) -> Outcome {
        let &Self { ref from, ref to, width, height } = self;
        for end in [from, to] {
            require!(end.x + width <= end.pitch, "a row is longer than its pitch");
            require!(height == 1 || end.pitch <= i32::MAX as usize, "a pitch is too long");
        }
        for row in (0..height).filter(|_| width > 0) {
            let ((from_host, from_device), (to_host, to_device)) = (from.row(row), to.row(row));
            match (from.kind, to.kind) {
                (HOST, DEVICE) => {
                    // SAFETY: the caller vouches for the row.
                    let bytes = unsafe { slice::from_raw_parts(from_host, width) };
                    device.memory.write(to_device, bytes)?;
                    device.counts.bytes_to_device += width as u64;
                }
                (DEVICE, HOST) => {
                    let bytes = device.memory.read(from_device, width)?;
                    // SAFETY: the caller vouches for the row.
                    unsafe { to_host.copy_from(bytes.as_ptr(), width) };
                    device.counts.bytes_to_host += width as u64;
                }
                (DEVICE, DEVICE) => device.memory.copy(to_device, from_device, width)?,
                kinds => return Err(format!("a copy between kinds {kinds:?} is not simulated")),
            }
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy2DAsync_v2(&rows: &Rows, stream: Handle) -> Status {
    // SAFETY: the caller describes memory that it has.
    let copy = move |device: &mut Device| unsafe { rows.copy(device) };
    call("a copy", || Device::current()?.queue(stream, "a copy", copy))
}

/// # Safety
/// As for [`Rows::copy`].
unsafe fn copy_row(to: End, from: End, stream: Handle) -> Status {
    // SAFETY: the caller vouches for both ends.
    unsafe { cuMemcpy2DAsync_v2(&Rows { width: to.pitch, height: 1, from, to }, stream) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: *mut u8,
    len: usize,
    on: Handle,
) -> Status {
    // SAFETY: the caller has `len` bytes there.
    unsafe { copy_row(End::device(to, len), End::host(from, len), on) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: *mut u8,
    from: u64,
    len: usize,
    on: Handle,
) -> Status {
    // SAFETY: the caller has `len` bytes there.
    unsafe { copy_row(End::host(to, len), End::device(from, len), on) }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, on: Handle) -> Status {
    // SAFETY: neither end is on the host.
    unsafe { copy_row(End::device(to, len), End::device(from, len), on) }
}
