//! Finds out whom a rank is waiting for. A collective does not say, and it may be waiting for a rank that
//! waits for a third.

use mpi::point_to_point::{Destination, Source};
use mpi::request::StaticScope;
use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator;

static ASK: u8 = 0;
static WAITING: u8 = 1;
static BUSY: u8 = 2;

/// MPI's thread answers for its process, whatever the others in that are doing.
pub struct RollCall {
    /// All ranks, for nothing else.
    communicator: SimpleCommunicator,
    /// While this rank is asking, what each has answered.
    answers: Option<Vec<Option<u8>>>,
}

impl RollCall {
    pub fn new(communicator: SimpleCommunicator) -> Self {
        Self { communicator, answers: None }
    }

    /// Answers those that ask whether this rank `is_waiting`. If it `asks` too, it does so once, and then
    /// notes their answers.
    pub fn attend(&mut self, is_waiting: bool, asks: bool) {
        if !asks {
            self.answers = None;
        } else if self.answers.is_none() {
            self.answers = Some(vec![None; self.communicator.size() as usize]);
            self.others().for_each(|rank| self.tell(rank, &ASK));
        }
        while let Some((message, _)) = self.communicator.any_process().immediate_matched_probe() {
            let (word, status) = message.matched_receive::<u8>();
            if word == ASK {
                self.tell(status.source_rank(), if is_waiting { &WAITING } else { &BUSY });
            } else if let Some(answers) = &mut self.answers {
                answers[status.source_rank() as usize] = Some(word);
            }
        }
    }

    /// What to tell the user after a wait of so many `seconds`.
    pub fn verdict(&self, seconds: u64) -> String {
        let said = |word| {
            let answer = |rank: i32| self.answers.as_ref().and_then(|all| all[rank as usize]);
            let ranks = self.others().filter(|&rank| answer(rank) == word);
            match &ranks.map(|rank| rank.to_string()).collect::<Vec<_>>()[..] {
                [] => None,
                [rank] => Some(format!("rank {rank} has")),
                ranks => Some(format!("ranks {} have", ranks.join(", "))),
            }
        };
        match (said(None), said(Some(BUSY))) {
            (Some(silent), _) => format!("{silent} not answered for {seconds} s"),
            (_, Some(busy)) => format!("{busy} kept the others waiting for {seconds} s"),
            _ => format!("all ranks have been waiting for one another for {seconds} s"),
        }
    }

    fn others(&self) -> impl Iterator<Item = i32> + use<> {
        let own = self.communicator.rank();
        (0..self.communicator.size()).filter(move |&rank| rank != own)
    }

    /// It does not wait, since that rank may never take the word.
    fn tell(&self, rank: i32, word: &'static u8) {
        std::mem::forget(self.communicator.process_at_rank(rank).immediate_send(StaticScope, word));
    }
}
