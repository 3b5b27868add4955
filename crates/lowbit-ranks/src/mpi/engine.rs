//! The calls to MPI, all on one thread.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use lowbit_kernels::nccl_wait;
use mpi::Threading;
use mpi::environment::Universe;
use mpi::request::{LocalScope, Request, scope};
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator, CommunicatorCollectives};

use super::roll_call::RollCall;
use crate::{Error, Fault};

/// MPI's own waits spin, on a core that the backward pass could use. Ours do so only for as long as
/// a round takes when all are there, and then sleep between polls.
const SPIN: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(50);
/// How soon a rank that is idle, or waiting, looks at the clock and answers a roll call.
pub const HEARTBEAT: Duration = Duration::from_millis(100);
const SUSPENSION: Duration = Duration::from_secs(2);
/// How long before it gives up a rank calls the roll, unless that is more than half its patience.
const ROLL_CALL: Duration = Duration::from_secs(5);

/// How long a wait may take, and what to say if one takes longer.
#[derive(Debug, Default)]
pub struct Patience {
    pub limit: Option<Duration>,
    pub fault: Option<Fault>,
}

/// This process in one of the engine's communicators.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    index: usize,
    pub rank: usize,
    pub size: usize,
}

/// The fields are dropped in this order, and the last finalises MPI.
pub struct Engine {
    communicators: Vec<SimpleCommunicator>,
    roll_call: RefCell<RollCall>,
    /// The first and the last of the heartbeats that have followed one another with no long gap.
    awake: Cell<[Instant; 2]>,
    patience: Arc<Mutex<Patience>>,
    universe: Universe,
}

impl Engine {
    pub fn start(patience: Arc<Mutex<Patience>>) -> Result<Self, Error> {
        match mpi::initialize_with_threading(Threading::Funneled) {
            None => Err(Error::Start("it has been started before".to_owned())),
            Some((_, Threading::Single)) => {
                Err(Error::Start("it allows no other thread".to_owned()))
            }
            Some((universe, _)) => {
                let roll_call = RollCall::new(universe.world().duplicate()).into();
                let awake = Cell::new([Instant::now(); 2]);
                Ok(Self { communicators: Vec::new(), roll_call, awake, patience, universe })
            }
        }
    }

    pub fn split(&mut self, label: usize) -> Place {
        let color = Color::with_value(label.try_into().expect("a label is below 2³¹"));
        self.keep(self.universe.world().split_by_color(color).expect("the colour is defined"))
    }

    pub fn neighbours(&mut self) -> Place {
        self.keep(self.universe.world().split_shared(0))
    }

    fn keep(&mut self, communicator: SimpleCommunicator) -> Place {
        let [rank, size] = [communicator.rank(), communicator.size()].map(|n| n as usize);
        self.communicators.push(communicator);
        Place { index: self.communicators.len() - 1, rank, size }
    }

    pub fn wire(&self, place: Place) -> Wire<'_> {
        Wire { communicator: &self.communicators[place.index], engine: self }
    }

    /// Exchanges last words on the one communicator that no group uses, where they cannot be taken
    /// for anything else.
    pub fn leave<T>(self, exchange: impl FnOnce(&Wire) -> T) -> T {
        exchange(&Wire { communicator: &self.universe.world(), engine: &self })
    }

    fn wait<'a>(&self, mut request: Request<'a, [u8], &LocalScope<'a>>) {
        let started = Instant::now();
        while let Err(unfinished) = request.test() {
            request = unfinished;
            if started.elapsed() < SPIN {
                thread::yield_now();
            } else {
                if started.elapsed() > HEARTBEAT {
                    self.watch(Some(started.elapsed()));
                }
                thread::sleep(NAP);
            }
        }
    }

    /// Ends the run if this rank has waited too long for the others: `in_mpi`, or in NCCL.
    pub fn watch(&self, in_mpi: Option<Duration>) {
        let Patience { limit, fault } =
            &*self.patience.lock().unwrap_or_else(PoisonError::into_inner);
        // A process that was suspended must not blame the others for that time.
        let ([first, last], now) = (self.awake.get(), Instant::now());
        let first = if now - last > SUSPENSION { now } else { first };
        self.awake.set([first, now]);
        let waited = in_mpi.max(nccl_wait()).map(|waited| waited.min(now - first + HEARTBEAT));
        let mut roll_call = self.roll_call.borrow_mut();
        let is_near = |limit: Duration| waited > Some(limit - ROLL_CALL.min(limit / 2));
        roll_call.attend(waited.is_some(), fault.is_none() && limit.is_some_and(is_near));
        if let Some(limit) = limit.filter(|&limit| waited > Some(limit)) {
            let world = self.universe.world();
            let timeout = || Fault { code: 1, message: roll_call.verdict(limit.as_secs()) };
            let Fault { code, message } = fault.clone().unwrap_or_else(timeout);
            let _ = writeln!(io::stderr(), "error: rank {}: {message}", world.rank());
            world.abort(code.into());
        }
    }
}

/// Moves bytes among the ranks of one communicator.
pub struct Wire<'a> {
    communicator: &'a SimpleCommunicator,
    engine: &'a Engine,
}

impl Wire<'_> {
    pub fn size(&self) -> usize {
        self.communicator.size() as usize
    }

    /// Each rank gets its own of the equal shards of every rank's `sent`.
    pub fn all_to_all(&self, sent: &[u8], received: &mut [u8]) {
        scope(|it| {
            self.engine.wait(self.communicator.immediate_all_to_all_into(it, sent, received))
        });
    }

    pub fn all_gather(&self, sent: &[u8], received: &mut [u8]) {
        scope(|it| {
            self.engine.wait(self.communicator.immediate_all_gather_into(it, sent, received))
        });
    }
}
