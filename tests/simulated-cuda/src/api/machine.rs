//! The driver's devices and contexts.

use std::ffi::c_char;
use std::fs::OpenOptions;
use std::io::Write;
use std::sync::Once;

use super::{Out, Status, call};
use crate::Outcome;
use crate::card::{CARDS, Card, DRIVER, LARGEST_BLOCK, LARGEST_GRID, MOST_THREADS, WARP};
use crate::device::{CURRENT, DEVICES};

const NO_DEVICE: Status = 100;

static STARTED: Once = Once::new();

fn card(ordinal: i32) -> Outcome<&'static Card> {
    require!(STARTED.is_completed(), "cuInit has not been called");
    Ok(CARDS.get(ordinal as usize).ok_or("there is no such device")?)
}

/// Adds a line of JSON for each device to the file that `SIMULATED_CUDA_COUNTS` names.
extern "C" fn write_counts() {
    let Some(path) = std::env::var_os("SIMULATED_CUDA_COUNTS") else { return };
    let mut file = OpenOptions::new().create(true).append(true).open(path).unwrap();
    for device in DEVICES.iter() {
        let line = serde_json::to_string(&device.lock().unwrap().counts).unwrap() + "\n";
        file.write_all(line.as_bytes()).unwrap();
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> Status {
    if CARDS.is_empty() {
        return NO_DEVICE;
    }
    // SAFETY: the C library calls the handler before it unloads this one.
    STARTED.call_once(|| assert_eq!(unsafe { libc::atexit(write_counts) }, 0));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<u32>) -> Status {
    version.write(*DRIVER);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: Status, text: Out<*const c_char>) -> Status {
    let words = if status == NO_DEVICE { c"no device is detected" } else { c"out of memory" };
    text.write(words.as_ptr());
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Status {
    call("cuDeviceGetCount", || card(0).map(|_| count.write(CARDS.len() as i32)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    call("cuDeviceGet", || card(ordinal).map(|_| device.write(ordinal)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, device: i32) -> Status {
    call("cuDeviceGetAttribute", || {
        let card = card(device)?;
        Ok(value.write(match attribute as usize {
            1 => MOST_THREADS,
            axis @ 2..=4 => LARGEST_BLOCK[axis - 2],
            axis @ 5..=7 => LARGEST_GRID[axis - 5],
            10 => WARP as u32,
            16 => card.multiprocessors,
            75 => card.capability / 10,
            76 => card.capability % 10,
            97 => card.shared as u32,
            other => return Err(format!("attribute {other} is not simulated")),
        }))
    })
}

/// # Safety
/// `buffer` must have `room` bytes.
unsafe fn write_text(text: &str, buffer: *mut u8, room: i32) -> Outcome {
    require!(text.len() < room as usize, "there is no room for `{text}`");
    // SAFETY: the text and its end fit.
    unsafe { buffer.copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, room: i32, device: i32) -> Status {
    // SAFETY: the caller has said how much room there is.
    call("cuDeviceGetName", || unsafe { write_text(card(device)?.name, name, room) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetPCIBusId(id: *mut u8, room: i32, device: i32) -> Status {
    let address = format!("ffff:{device:02x}:00.0");
    // SAFETY: as in `cuDeviceGetName`.
    call("cuDeviceGetPCIBusId", || unsafe { write_text(&address, id, room) })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) -> Status {
    call("cuDeviceGetUuid", || card(device).map(|_| uuid.write([device as u8 + 1; 16])))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) -> Status {
    call("cuDeviceTotalMem", || Ok(bytes.write(card(device)?.memory)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) -> Status {
    call("cuDevicePrimaryCtxRetain", || card(device).map(|_| context.write(device as usize + 1)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<usize>) -> Status {
    call("cuCtxGetCurrent", || Ok(context.write(CURRENT.get().map_or(0, |ordinal| ordinal + 1))))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> Status {
    call("cuCtxSetCurrent", || {
        require!(context <= CARDS.len(), "that is no context");
        CURRENT.set(context.checked_sub(1));
        Ok(())
    })
}
