//! Tells when this process is waiting for others in NCCL. The host does not wait for a collective, and
//! when it waits for the GPU, it cannot tell what that is doing.

use std::io;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::DriverError;
use cudarc::driver::result::{ctx, event};
use cudarc::driver::sys::{CUcontext, CUevent, CUresult};

const POLL: Duration = Duration::from_millis(50);

/// When each wait that is under way began.
static WAITS: Mutex<Vec<Instant>> = Mutex::new(Vec::new());

pub fn longest() -> Option<Duration> {
    WAITS.lock().unwrap_or_else(PoisonError::into_inner).first().map(Instant::elapsed)
}

/// A wait, which lasts until it is dropped.
pub struct Wait(Instant);

impl Wait {
    pub fn begin() -> Self {
        let now = Instant::now();
        WAITS.lock().unwrap_or_else(PoisonError::into_inner).push(now);
        Self(now)
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        let mut waits = WAITS.lock().unwrap_or_else(PoisonError::into_inner);
        let place = waits.iter().position(|&began| began == self.0);
        place.map(|place| waits.remove(place));
    }
}

/// The events before and after a collective in its stream, which nothing else refers to.
pub struct Span {
    pub context: CUcontext,
    pub ends: [CUevent; 2],
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Span {}

/// Starts a thread that follows one stream's collectives in turn, until the sender is dropped.
pub fn watcher() -> io::Result<Sender<Span>> {
    let (sender, spans) = channel::<Span>();
    // A fault of the device shows in its own thread too, which reports it.
    let watch = move || spans.into_iter().for_each(|span| span.follow().unwrap_or_default());
    thread::Builder::new().name("nccl".to_owned()).spawn(watch).map(|_| sender)
}

impl Span {
    /// Until the first event, the GPU is at its own work. Between the two, it needs the other ranks.
    fn follow(self) -> Result<(), DriverError> {
        // SAFETY: a group's context lives to the end, and the events until they are destroyed here.
        unsafe {
            ctx::set_current(self.context)?;
            let mut wait = None;
            for end in self.ends {
                while event::query(end) == Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) {
                    thread::sleep(POLL);
                }
                wait.get_or_insert_with(Wait::begin);
                event::destroy(end)?;
            }
        }
        Ok(())
    }
}
