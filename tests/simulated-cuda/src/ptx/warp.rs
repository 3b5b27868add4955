//! Takes a warp's lanes through the code. Where they part ways, those furthest behind go first, so
//! that they meet again.

use std::ops::Range;

use super::access::Spaces;
use super::asynchronous::UnderWay;
use super::decode::Register;
use crate::Outcome;
use crate::card::WARP;

/// One register of every lane. Bits above an operation's type mean nothing to it.
pub type Lanes = [u64; WARP];
/// A bit for each lane.
pub type Mask = u32;
pub type Work = Box<dyn Fn(&mut Warp, &mut Spaces, Mask) -> Outcome + Send>;

/// What stands for a value that the ISA leaves open: a NaN in every type of float.
pub const UNDEFINED: u64 = 0x7fff_7fff_7fff_7fff;

pub enum Action {
    Plain(Work),
    /// Work that waits for all the lanes which a register names, unless they have exited.
    Together(Register, Work),
    /// Work that all 32 lanes must come to.
    Aligned(Work),
    Branch(usize),
    Barrier,
    Exit,
}

pub struct Instruction {
    pub guard: Option<(Register, bool)>,
    pub action: Action,
    pub text: String,
}

/// Lanes that are at one instruction.
#[derive(Clone, Copy)]
struct Path {
    at: usize,
    lanes: Mask,
    is_waiting: bool,
}

pub struct Warp {
    pub registers: Vec<Lanes>,
    /// The number of lane 0 in its block.
    pub first_thread: usize,
    /// Each lane's local memory, end to end.
    pub local: Vec<Option<u8>>,
    pub under_way: UnderWay,
    /// In the order of the code.
    paths: Vec<Path>,
}

pub fn each(lanes: Mask) -> impl Iterator<Item = usize> {
    (0..WARP).filter(move |lane| lanes >> lane & 1 == 1)
}

impl Warp {
    pub fn new(registers: Vec<Lanes>, threads: Range<usize>, local_bytes: usize) -> Self {
        let lanes = Mask::MAX >> (WARP - threads.len());
        let paths = vec![Path { at: 0, lanes, is_waiting: false }];
        Self {
            registers,
            first_thread: threads.start,
            local: vec![None; WARP * local_bytes],
            under_way: UnderWay::default(),
            paths,
        }
    }

    #[inline]
    pub fn set(&mut self, target: Register, lanes: Mask, values: &Lanes) {
        match lanes {
            Mask::MAX => self.registers[target] = *values,
            _ => each(lanes).for_each(|lane| self.registers[target][lane] = values[lane]),
        }
    }

    /// The lanes in which a predicate is true.
    pub fn ballot(&self, predicate: Register) -> Mask {
        self.registers[predicate].iter().rev().fold(0, |mask, &it| mask << 1 | it as Mask & 1)
    }

    /// Goes on to the end, or to a barrier, whose place it returns. The next call goes on after that.
    pub fn run(
        &mut self,
        code: &[Instruction],
        spaces: &mut Spaces,
        count: &mut u64,
    ) -> Outcome<Option<usize>> {
        while let Some(index) = self.paths.iter().position(|path| !path.is_waiting) {
            let at = self.paths[index].at;
            let instruction = code.get(at).ok_or("it runs past its last instruction")?;
            *count += 1;
            self.step(index, instruction, spaces).map_err(|fault| {
                format!("warp {}, at `{}`: {fault}", self.first_thread / WARP, instruction.text)
            })?;
            if self.paths.len() > 1 {
                self.paths.sort_by_key(|path| path.at);
                self.paths.dedup_by(|path, kept| {
                    let meets = path.at == kept.at;
                    if meets {
                        (kept.lanes, kept.is_waiting) = (kept.lanes | path.lanes, false);
                    }
                    meets
                });
            }
        }
        match self.paths[..] {
            [] => Ok(None),
            [Path { at, lanes, .. }] if matches!(code[at].action, Action::Barrier) => {
                self.paths[0] = Path { at: at + 1, lanes, is_waiting: false };
                Ok(Some(at))
            }
            [Path { at, lanes, .. }, ..] => {
                Err(format!("lanes {lanes:#x} wait for ever at `{}`", code[at].text))
            }
        }
    }

    fn step(&mut self, index: usize, instruction: &Instruction, spaces: &mut Spaces) -> Outcome {
        let Path { at, lanes, .. } = self.paths[index];
        let active = lanes
            & match instruction.guard {
                Some((predicate, true)) => self.ballot(predicate),
                Some((predicate, false)) => !self.ballot(predicate),
                None => Mask::MAX,
            };
        self.paths[index].at += 1;
        let absent = match instruction.action {
            _ if active == 0 => return Ok(()),
            Action::Barrier => Mask::MAX,
            Action::Aligned(_) => !active,
            Action::Together(members, _) => {
                let members = self.registers[members][active.trailing_zeros() as usize] as Mask;
                require!(active & !members == 0, "a lane is not among its own members");
                members & !active & self.paths.iter().fold(0, |live, path| live | path.lanes)
            }
            _ => 0,
        };
        match &instruction.action {
            _ if absent != 0 => {
                require!(active == lanes, "only some of the lanes that have come take part");
                self.paths[index] = Path { at, lanes, is_waiting: true };
            }
            Action::Plain(work) | Action::Together(_, work) | Action::Aligned(work) => {
                work(self, spaces, active)?;
            }
            &Action::Branch(target) => {
                self.leave(index, active);
                self.paths.push(Path { at: target, lanes: active, is_waiting: false });
            }
            Action::Exit | Action::Barrier => {
                self.leave(index, active);
                self.paths.iter_mut().for_each(|path| path.is_waiting = false);
            }
        }
        Ok(())
    }

    fn leave(&mut self, index: usize, lanes: Mask) {
        self.paths[index].lanes &= !lanes;
        self.paths.retain(|path| path.lanes != 0);
    }
}
