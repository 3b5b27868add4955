//! One card with its primary context.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use crate::Outcome;
use crate::card::{CARDS, Card};
use crate::counts::Counts;
use crate::memory::Memory;
use crate::order::{Clock, Order};
use crate::ptx::{Kernel, Spares};

pub struct Device {
    pub ordinal: usize,
    pub card: &'static Card,
    pub memory: Memory,
    pub order: Order,
    pub counts: Counts,
    /// Each with the point and the count of instructions at which it was last recorded.
    pub events: HashMap<usize, Option<(Clock, u64)>>,
    pub events_made: usize,
    pub kernels: Vec<Kernel>,
    pub spares: Spares,
    /// The stream whose work is being recorded and not done, and that work so far.
    pub capture: Option<(Handle, Graph)>,
    /// Graphs and their executables, until they are destroyed.
    pub graphs: Vec<Option<Graph>>,
}

/// Pieces of work by name, in their order.
pub type Graph = Vec<(String, Arc<dyn Fn(&mut Device) -> Outcome + Send + Sync>)>;

pub static DEVICES: LazyLock<Vec<Mutex<Device>>> = LazyLock::new(|| {
    CARDS.iter().enumerate().map(|(ordinal, card)| Device::new(ordinal, card).into()).collect()
});

thread_local! {
    /// The device whose context is current.
    pub static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// A stream, an event or a module, as the program holds it.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Handle(usize);

impl Handle {
    pub fn index(self) -> usize {
        self.0 % (1 << 32)
    }

    /// The device that made it.
    pub fn owner(self) -> Outcome<MutexGuard<'static, Device>> {
        let device = DEVICES.get((self.0 >> 32).wrapping_sub(1));
        Ok(device
            .ok_or("that is no handle, and the default stream is not simulated")?
            .lock()
            .unwrap())
    }
}

impl Device {
    pub fn new(ordinal: usize, card: &'static Card) -> Self {
        Self {
            ordinal,
            card,
            memory: Memory::new(ordinal, card.memory),
            order: Order::default(),
            counts: Counts::default(),
            events: HashMap::new(),
            events_made: 0,
            kernels: Vec::new(),
            spares: Spares::default(),
            capture: None,
            graphs: Vec::new(),
        }
    }

    pub fn current() -> Outcome<MutexGuard<'static, Self>> {
        Ok(DEVICES[CURRENT.get().ok_or("this thread has no current context")?].lock().unwrap())
    }

    pub fn handle(&self, index: usize) -> Handle {
        Handle((self.ordinal + 1) << 32 | index)
    }

    pub fn index_of(&self, handle: Handle) -> Outcome<usize> {
        require!(handle == self.handle(handle.index()), "a handle is not of the current context");
        Ok(handle.index())
    }

    /// For a call that would spoil a capture, or that is not simulated in one.
    pub fn require_no_capture(&self) -> Outcome {
        require!(self.capture.is_none(), "a stream is being captured");
        Ok(())
    }

    /// Records `work` if `stream` is being captured, and otherwise [runs](Self::run) it.
    pub fn queue(
        &mut self,
        stream: Handle,
        name: &str,
        work: impl Fn(&mut Self) -> Outcome + Send + Sync + 'static,
    ) -> Outcome {
        match &mut self.capture {
            Some((captured, graph)) if *captured == stream => {
                graph.push((name.to_owned(), Arc::new(work)));
                Ok(())
            }
            _ => self.run(stream, name, work),
        }
    }

    /// Does `work` now, as the next piece in `stream`.
    pub fn run(
        &mut self,
        stream: Handle,
        name: &str,
        work: impl FnOnce(&mut Self) -> Outcome,
    ) -> Outcome {
        self.require_no_capture()?;
        let stream = self.index_of(stream)?;
        work(self)?;
        let footprint = self.memory.take_footprint();
        *self.counts.bytes_moved.entry(name.to_owned()).or_default() +=
            footprint.read.bytes() + footprint.written.bytes();
        self.order.add(stream, name, footprint)
    }

    pub fn host_waits(&mut self, point: &Clock) -> Outcome {
        self.counts.host_waits += u64::from(self.order.host_waits(point));
        self.require_no_capture()
    }
}
