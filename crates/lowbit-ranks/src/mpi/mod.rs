//! Groups over MPI.
//!
//! One thread makes every call, in the order in which they were asked for. So tensors travel while
//! the caller computes, and the library need not be safe for several threads.

mod engine;
mod roll_call;
mod transfer;

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use burn::tensor::Tensor;
use lowbit_kernels::{Alone, Collective, Pending, Ranks};

use crate::{Error, Fault};
use engine::{Engine, HEARTBEAT, Patience, Place};

/// How long a process that has failed waits for the others to notice.
const GRACE: Duration = Duration::from_secs(10);

type Job = Box<dyn FnOnce(&mut Option<Engine>) + Send>;

/// The way to MPI's thread.
#[derive(Clone, Debug)]
struct Queue(Sender<Job>);

impl Queue {
    fn submit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Option<Engine>) -> T + Send + 'static,
    ) -> Answer<T> {
        let (sender, receiver) = channel();
        // Nobody may be waiting any more; and if the thread has gone, the wait says so.
        let _ = self.0.send(Box::new(move |engine| drop(sender.send(work(engine)))));
        Answer(Mutex::new(receiver))
    }

    fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Answer<T> {
        self.submit(|engine| work(engine.as_mut().expect("this process has not left")))
    }

    fn group(&self, open: impl FnOnce(&mut Engine) -> Place + Send + 'static) -> Arc<dyn Ranks> {
        match self.ask(open).wait() {
            Place { size: 1, .. } => Arc::new(Alone),
            place => Arc::new(Group { queue: self.clone(), place }),
        }
    }
}

struct Answer<T>(Mutex<Receiver<T>>);

impl<T> Answer<T> {
    fn wait(self) -> T {
        let receiver = self.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        receiver.recv().expect("MPI's thread runs")
    }
}

#[derive(Clone, Debug)]
pub struct Joined {
    queue: Queue,
    patience: Arc<Mutex<Patience>>,
    pub all: Arc<dyn Ranks>,
    pub neighbours: Arc<dyn Ranks>,
}

impl Joined {
    pub fn new(started: usize) -> Result<Self, Error> {
        let (sender, jobs) = channel::<Job>();
        let serve = move || {
            let mut engine = None;
            loop {
                match jobs.recv_timeout(HEARTBEAT) {
                    Ok(job) => job(&mut engine),
                    Err(RecvTimeoutError::Timeout) => engine.iter().for_each(|it| it.watch(None)),
                    Err(RecvTimeoutError::Disconnected) => break,
                }
            }
            // Finalising would wait for processes that may be waiting for this one.
            std::mem::forget(engine);
        };
        let thread = thread::Builder::new().name("mpi".to_owned()).spawn(serve);
        thread.map_err(|error| Error::Start(error.to_string()))?;

        let (queue, patience) = (Queue(sender), Arc::<Mutex<Patience>>::default());
        let shared = patience.clone();
        queue.submit(|engine| Engine::start(shared).map(|it| *engine = Some(it))).wait()?;
        let all = queue.group(|engine| engine.split(0));
        if all.size() != started {
            return Err(Error::Apart { started, joined: all.size() });
        }
        Ok(Self { neighbours: queue.group(Engine::neighbours), queue, patience, all })
    }

    pub fn group(&self, label: usize) -> Arc<dyn Ranks> {
        self.queue.group(move |engine| engine.split(label))
    }

    pub fn limit_waits(&self, limit: Duration) {
        self.patience.lock().unwrap_or_else(PoisonError::into_inner).limit = Some(limit);
    }

    pub fn leave(self, fault: Option<Fault>) -> Vec<Option<Fault>> {
        let words = |Fault { code, message }: &Fault| [&[*code], message.as_bytes()].concat();
        let own = fault.as_ref().map(words).unwrap_or_default();
        if fault.is_some() {
            let mut patience = self.patience.lock().unwrap_or_else(PoisonError::into_inner);
            *patience = Patience { limit: Some(GRACE), fault };
        }
        let farewell = self.queue.submit(move |engine| {
            engine.take().expect("a process leaves once").leave(|it| transfer::exchange(it, &own))
        });
        let fault = |words: Vec<u8>| {
            let (&code, message) = words.split_first()?;
            Some(Fault { code, message: String::from_utf8_lossy(message).into_owned() })
        };
        farewell.wait().into_iter().map(fault).collect()
    }
}

#[derive(Debug)]
struct Group {
    queue: Queue,
    place: Place,
}

impl Ranks for Group {
    fn rank(&self) -> usize {
        self.place.rank
    }

    fn size(&self) -> usize {
        self.place.size
    }

    fn start(&self, operation: Collective, bucket: Vec<Tensor<1>>) -> Pending {
        let (device, place) = (bucket.first().map(Tensor::device), self.place);
        // Flex hands over its buffer. Any other device is waited for, and copied from.
        let bucket = bucket.into_iter().map(Tensor::into_data).collect();
        let answer =
            self.queue.ask(move |engine| transfer::run(&engine.wire(place), operation, bucket));
        Box::new(move || {
            let results = answer.wait().into_iter().zip(device.iter().cycle());
            let tensors = results.map(|(data, device)| {
                let dtype = data.dtype();
                Tensor::from_data(data, (device, dtype))
            });
            tensors.collect()
        })
    }

    fn exchange(&self, bytes: Vec<u8>) -> Vec<Vec<u8>> {
        let place = self.place;
        self.queue.ask(move |engine| transfer::exchange(&engine.wire(place), &bytes)).wait()
    }
}
