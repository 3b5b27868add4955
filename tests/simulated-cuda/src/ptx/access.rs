//! Loads, stores and atomic operations.

use super::decode::{Decoder, Register};
use super::shared::Shared;
use super::warp::{Action, Warp, each};
use crate::Outcome;
use crate::card::WARP;
use crate::memory::Memory;
use crate::number::{Float, from_bytes};

const WINDOW: u64 = 1 << 24;

/// Each but the global one has a window among the generic addresses. A space's own addresses are the
/// same, so `cvta` changes nothing, and an address in the wrong space is seen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    Global,
    Shared,
    Local,
    Parameter,
    Table,
}

impl Space {
    pub fn address(self, offset: usize) -> u64 {
        self as u64 * WINDOW + offset as u64
    }

    pub fn named(word: &str) -> Option<Self> {
        match word {
            "global" => Some(Self::Global),
            "shared" => Some(Self::Shared),
            "local" => Some(Self::Local),
            "param" => Some(Self::Parameter),
            "const" => Some(Self::Table),
            _ => None,
        }
    }
}

pub struct Spaces<'a> {
    pub global: &'a mut Memory,
    pub shared: Shared,
    pub parameters: &'a [u8],
    pub constants: &'a [u8],
}

/// An operand that addresses `len` bytes in each lane.
#[derive(Clone, Copy)]
pub struct Pointer {
    pub space: Option<Space>,
    pub address: (Register, i64),
    pub len: usize,
}

impl Pointer {
    /// The space, and the address in it.
    pub fn resolve(self, warp: &Warp, lane: usize) -> Outcome<(Space, usize)> {
        let address = warp.registers[self.address.0][lane].wrapping_add_signed(self.address.1);
        require!(
            address.is_multiple_of(self.len as u64),
            "{address:#x} is misaligned for {} bytes",
            self.len
        );
        let windows = [Space::Shared, Space::Local, Space::Parameter, Space::Table];
        let space =
            *windows.get((address / WINDOW).wrapping_sub(1) as usize).unwrap_or(&Space::Global);
        let fits = |named| named == space || (named, space) == (Space::Global, Space::Table);
        require!(self.space.is_none_or(fits), "{address:#x} is out of bounds of its space");
        Ok((space, (address - space.address(0)) as usize))
    }

    fn local(self, warp: &mut Warp, lane: usize, offset: usize) -> Outcome<&mut [Option<u8>]> {
        let size = warp.local.len() / WARP;
        require!(offset + self.len <= size, "{offset} is out of bounds of local memory");
        Ok(&mut warp.local[lane * size + offset..][..self.len])
    }

    fn load(self, warp: &mut Warp, spaces: &mut Spaces, lane: usize) -> Outcome<[u8; 32]> {
        let (mut bytes, len) = ([0; 32], self.len);
        let (space, at) = self.resolve(warp, lane)?;
        let source = match space {
            Space::Global => spaces.global.read(at as u64, len)?,
            Space::Shared => spaces.shared.read(warp.first_thread + lane, at, len)?,
            Space::Parameter => spaces.parameters.get(at..at + len).ok_or("out of bounds")?,
            Space::Table => spaces.constants.get(at..at + len).ok_or("out of bounds")?,
            Space::Local => {
                let local: Option<Vec<u8>> = self.local(warp, lane, at)?.iter().copied().collect();
                &local.ok_or("it reads local memory that was never written")?
            }
        };
        bytes[..len].copy_from_slice(source);
        Ok(bytes)
    }

    fn store(self, warp: &mut Warp, spaces: &mut Spaces, lane: usize, bytes: &[u8]) -> Outcome {
        match self.resolve(warp, lane)? {
            (Space::Global, at) => spaces.global.write(at as u64, bytes),
            (Space::Shared, at) => spaces.shared.write(warp.first_thread + lane, at, bytes),
            (Space::Local, at) => {
                self.local(warp, lane, at)?
                    .iter_mut()
                    .zip(bytes)
                    .for_each(|(to, &it)| *to = Some(it));
                Ok(())
            }
            (space, _) => Err(format!("it writes to {space:?} space")),
        }
    }
}

pub fn decode(name: &str, it: &mut Decoder) -> Option<Action> {
    // Caches and orderings make no difference to threads that run in turn.
    let hints = ["nc", "volatile", "relaxed", "acquire", "release", "acq_rel", "cta", "gpu", "sys"];
    while it.one_of(&hints).is_some() {}
    let space = it.take(Space::named);
    if name == "atom" {
        return atomic(space, it);
    }
    let count = it.take(|word| word.strip_prefix('v')?.parse().ok()).unwrap_or(1);
    let (kind, is_load) = (it.bits()?, name == "ld");
    let registers = it.registers(usize::from(!is_load)).filter(|all| all.len() == count)?;
    let size = kind.bits as usize / 8;
    let pointer = Pointer { space, address: it.address(usize::from(is_load))?, len: count * size };
    Some(Action::Plain(Box::new(move |warp, spaces, active| {
        for lane in each(active) {
            if is_load {
                let bytes = pointer.load(warp, spaces, lane)?;
                for (&register, bytes) in registers.iter().zip(bytes.chunks(size)) {
                    warp.registers[register][lane] = kind.extend(from_bytes(bytes));
                }
            } else {
                let mut bytes = [0; 32];
                for (&register, bytes) in registers.iter().zip(bytes.chunks_mut(size)) {
                    bytes.copy_from_slice(&warp.registers[register][lane].to_le_bytes()[..size]);
                }
                pointer.store(warp, spaces, lane, &bytes[..pointer.len])?;
            }
        }
        Ok(())
    })))
}

/// The sums of Burn's reductions.
fn atomic(space: Option<Space>, it: &mut Decoder) -> Option<Action> {
    (space == Some(Space::Global) && it.flag("add")).then_some(())?;
    it.flag("noftz");
    let (float, _) = it.floats().filter(|&(_, count)| count == 1)?;
    let (target, term) = (it.register(0)?, it.register(2)?);
    let pointer = Pointer { space, address: it.address(1)?, len: float.size() };
    Some(Action::Plain(Box::new(move |warp, spaces, active| {
        for lane in each(active) {
            let old = from_bytes(&pointer.load(warp, spaces, lane)?[..pointer.len]);
            let sum = float.nearest(float.widen(old) + float.widen(warp.registers[term][lane]));
            let sum = if float == Float::F32 { float.flush(sum) } else { sum };
            pointer.store(warp, spaces, lane, &sum.to_le_bytes()[..pointer.len])?;
            warp.registers[target][lane] = old;
        }
        Ok(())
    })))
}
