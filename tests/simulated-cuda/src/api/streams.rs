//! The driver's streams and events.

use super::{Out, Status, call};
use crate::Outcome;
use crate::device::{Device, Handle};
use crate::order::Clock;
use crate::plant::{HANG, PLANT, Plant, wait_out_any_hang};

const NON_BLOCKING: u32 = 1;
const NOT_READY: Status = 600;

/// `None` before it is first recorded.
fn mark(device: &mut Device, event: Handle) -> Outcome<&mut Option<(Clock, u64)>> {
    let index = device.index_of(event)?;
    Ok(device.events.get_mut(&index).ok_or("the event has been destroyed")?)
}

/// A card would not wait at all for an event that was never recorded.
fn recorded(device: &mut Device, event: Handle) -> Outcome<(Clock, u64)> {
    Ok(mark(device, event)?.clone().ok_or("the event was never recorded")?)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: u32) -> Status {
    call("cuStreamCreate", || {
        require!(flags == NON_BLOCKING, "the default stream is not simulated");
        let mut device = Device::current()?;
        let index = device.order.new_stream();
        Ok(stream.write(device.handle(index)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: Out<Handle>, flags: u32, _: i32) -> Status {
    cuStreamCreate(stream, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    call("cuStreamDestroy", || stream.owner())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    wait_out_any_hang();
    call("cuStreamSynchronize", || {
        let mut device = stream.owner()?;
        let end = device.order.end_of(stream.index());
        device.host_waits(&end)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> Status {
    call("cuStreamWaitEvent", || {
        let mut device = stream.owner()?;
        let (point, _) = recorded(&mut device, event)?;
        if *PLANT != Some(Plant::MissingWait) || device.counts.stream_waits > 0 {
            device.order.stream_waits(stream.index(), &point);
        }
        device.counts.stream_waits += 1;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, _flags: u32) -> Status {
    call("cuEventCreate", || {
        let device = &mut *Device::current()?;
        device.events_made += 1;
        device.events.insert(device.events_made, None);
        Ok(event.write(device.handle(device.events_made)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    call("cuEventDestroy", || {
        Ok(event.owner()?.events.remove(&event.index()).ok_or("the event has been destroyed")?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    call("cuEventRecord", || {
        let mut device = stream.owner()?;
        device.require_no_capture()?;
        let now = (device.order.end_of(stream.index()), device.counts.instructions);
        *mark(&mut device, event)? = Some(now);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    wait_out_any_hang();
    call("cuEventSynchronize", || {
        let mut device = event.owner()?;
        let (point, _) = recorded(&mut device, event)?;
        device.host_waits(&point)
    })
}

/// Work is done as it is queued. That the host has seen it done is not taken to order anything.
#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Status {
    if HANG.get().is_some_and(|&first| event.index() >= first) {
        return NOT_READY;
    }
    call("cuEventQuery", || recorded(&mut *event.owner()?, event))
}

/// An instruction counts as a microsecond, so that a tuner always makes the same choice. There is no
/// `_v2`, as in drivers before 12.8.
#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    call("cuEventElapsedTime", || {
        let mut device = start.owner()?;
        let (start, end) = (recorded(&mut device, start)?.1, recorded(&mut device, end)?.1);
        Ok(milliseconds.write(((end as f64 - start as f64) / 1e3) as f32))
    })
}
