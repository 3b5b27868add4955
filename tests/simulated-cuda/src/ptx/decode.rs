//! From statements to instructions. One with a name or a modifier that nothing here reads is a fault.

use std::array::from_fn;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::access::Space;
use super::parse::{Module, Operand, Statement, number};
use super::warp::{Action, Instruction, Lanes};
use super::{access, asynchronous, convert, floats, integers, lanes, tensor_cores};
use crate::Outcome;
use crate::number::{Float, Integer, Rounding};

/// The first registers of every warp.
pub const SPECIAL_REGISTERS: [&str; 13] = [
    "%tid.x",
    "%tid.y",
    "%tid.z",
    "%ntid.x",
    "%ntid.y",
    "%ntid.z",
    "%ctaid.x",
    "%ctaid.y",
    "%ctaid.z",
    "%nctaid.x",
    "%nctaid.y",
    "%nctaid.z",
    "%laneid",
];

/// A place in a warp's register file.
pub type Register = usize;

#[derive(Default)]
pub struct Code {
    pub instructions: Vec<Instruction>,
    pub registers: usize,
    /// Numbers and variables' addresses have registers too.
    pub immediates: Vec<(Register, u64)>,
    pub parameters: Vec<Range<usize>>,
    pub local_bytes: usize,
    /// The module's constant arrays, end to end.
    pub tables: Vec<u8>,
}

/// The registers so far, by their names.
#[derive(Default)]
struct Names<'a> {
    registers: HashMap<&'a str, Register>,
    addresses: HashMap<&'a str, u64>,
}

impl<'a> Names<'a> {
    fn register(&mut self, word: &'a str) -> Register {
        let next = self.registers.len();
        *self.registers.entry(word).or_insert(next)
    }
}

impl Code {
    pub fn new(module: &Module) -> Outcome<Self> {
        let (mut code, mut names) = (Self::default(), Names::default());
        names.registers.extend(SPECIAL_REGISTERS.into_iter().zip(0..));
        for variable in &module.variables {
            let after = |end: usize| end.next_multiple_of(variable.alignment);
            let (space, offset) = match (variable.space, variable.size) {
                ("shared", 0) => (Space::Shared, 0),
                ("param", size) => {
                    let start = after(code.parameters.last().map_or(0, |last| last.end));
                    code.parameters.push(start..start + size);
                    (Space::Parameter, start)
                }
                ("local", size) => {
                    code.local_bytes = after(code.local_bytes) + size;
                    (Space::Local, code.local_bytes - size)
                }
                ("const" | "global", size) => {
                    code.tables.resize(after(code.tables.len()), 0);
                    code.tables.extend(&variable.initial);
                    (Space::Table, code.tables.len() - size)
                }
                (space, _) => return Err(format!("a variable in .{space} is not simulated")),
            };
            names.addresses.insert(variable.name, space.address(offset));
        }

        let mut unknown = BTreeMap::new();
        for statement in &module.body {
            let guard = statement.guard.map(|(word, wanted)| (names.register(word), wanted));
            let text = statement.text.split_whitespace().collect::<Vec<_>>().join(" ");
            match decode(statement, module, &mut names) {
                Some(action) => code.instructions.push(Instruction { guard, action, text }),
                None => drop(unknown.insert(statement.opcode, text)),
            }
        }
        require!(unknown.is_empty(), "unknown instructions: {:?}", unknown.values());

        code.registers = names.registers.len();
        for (word, register) in names.registers {
            let is_virtual =
                word.ends_with(|it: char| it.is_ascii_digit()) || word.starts_with("%SP");
            match number(word).or(names.addresses.get(word).copied()) {
                Some(value) => code.immediates.push((register, value)),
                None if is_virtual
                    || !word.starts_with('%')
                    || register < SPECIAL_REGISTERS.len() => {}
                None => return Err(format!("{word} is not simulated")),
            }
        }
        Ok(code)
    }
}

fn decode<'a>(statement: &Statement<'a>, module: &Module, names: &mut Names<'a>) -> Option<Action> {
    let mut parts = statement.opcode.split('.');
    let name = parts.next()?;
    let it = &mut Decoder { modifiers: parts.collect(), operands: &statement.operands, names };
    let action = match (name, &statement.operands[..]) {
        ("bra", [Operand::Word(label)]) => {
            it.flag("uni");
            Action::Branch(*module.labels.get(label)?)
        }
        ("ret" | "exit", []) => Action::Exit,
        ("trap", []) => Action::Plain(Box::new(|_, _, _| Err("it traps".to_owned()))),
        ("bar", [Operand::Word("0")]) if it.modifiers == ["sync"] => return Some(Action::Barrier),
        ("fence", []) if it.flag("proxy") => return Some(asynchronous::proxy_fence()),
        // Threads run in turn, so every access is seen at once.
        ("fence" | "membar", []) => return Some(Action::Plain(Box::new(|_, _, _| Ok(())))),
        ("bar" | "activemask" | "shfl" | "vote", _) => lanes::decode(name, it)?,
        ("ld" | "st" | "atom", _) => access::decode(name, it)?,
        ("ldmatrix" | "mma", _) => tensor_cores::decode(name, it)?,
        ("cp" | "wgmma", _) => asynchronous::decode(name, it)?,
        ("mov" | "cvt" | "cvta" | "selp", _) => convert::decode(name, it)?,
        _ => match it.floats() {
            Some(floats) => floats::decode(name, floats, it)?,
            None => integers::decode(name, it)?,
        },
    };
    it.modifiers.is_empty().then_some(action)
}

/// One statement. Each method takes what it reads out of the modifiers.
pub struct Decoder<'a, 'b> {
    modifiers: Vec<&'a str>,
    pub operands: &'b [Operand<'a>],
    names: &'b mut Names<'a>,
}

impl<'a> Decoder<'a, '_> {
    /// The first modifier that `read` knows.
    pub fn take<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let place = self.modifiers.iter().position(|it| read(it).is_some())?;
        read(self.modifiers.remove(place))
    }

    pub fn one_of(&mut self, words: &[&str]) -> Option<&'a str> {
        self.take(|it| words.contains(&it).then_some(it))
    }

    pub fn flag(&mut self, word: &str) -> bool {
        self.one_of(&[word]).is_some()
    }

    pub fn integer(&mut self) -> Option<Integer> {
        self.take(integer)
    }

    /// A type of floats, and how many a register holds.
    pub fn floats(&mut self) -> Option<(Float, u32)> {
        self.take(floats)
    }

    /// Any type, as the bits that it takes.
    pub fn bits(&mut self) -> Option<Integer> {
        let unsigned =
            |(float, count): (Float, u32)| Integer { bits: float.bits() * count, signed: false };
        self.take(|it| integer(it).or(floats(it).map(unsigned)))
    }

    /// `.rn` and its like, or with `suffix` "i", `.rni`.
    pub fn rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.take(|it| match it.strip_suffix(suffix)? {
            "rn" => Some(Rounding::Nearest),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    /// The registers of an operand that is a word or a vector.
    pub fn registers(&mut self, place: usize) -> Option<Vec<Register>> {
        match self.operands.get(place)? {
            Operand::Word(word) if !word.starts_with('!') => Some(vec![self.names.register(word)]),
            Operand::Vector(words) => {
                Some(words.iter().map(|it| self.names.register(it)).collect())
            }
            _ => None,
        }
    }

    pub fn register(&mut self, place: usize) -> Option<Register> {
        self.registers(place).filter(|all| all.len() == 1).map(|all| all[0])
    }

    pub fn address(&mut self, place: usize) -> Option<(Register, i64)> {
        let &Operand::Address(base, offset) = self.operands.get(place)? else { return None };
        Some((self.names.register(base), offset))
    }

    /// The instruction that sets its first operand to `function` of the others, lane by lane.
    pub fn compute<const N: usize>(
        &mut self,
        function: impl Fn([u64; N]) -> u64 + Send + 'static,
    ) -> Option<Action> {
        self.compute_each(1, move |_, sources| function(sources))
    }

    /// The same for a first operand of `count` registers. `function` also gets the place among them.
    pub fn compute_each<const N: usize>(
        &mut self,
        count: u32,
        function: impl Fn(u32, [u64; N]) -> u64 + Send + 'static,
    ) -> Option<Action> {
        let targets = self.registers(0).filter(|all| all.len() == count as usize)?;
        let sources = (1..self.operands.len()).map(|place| self.register(place));
        let sources: [Register; N] = sources.collect::<Option<Vec<_>>>()?.try_into().ok()?;
        Some(Action::Plain(Box::new(move |warp, _, active| {
            for (place, &target) in (0..).zip(&targets) {
                let sources = sources.map(|source| &warp.registers[source]);
                let values: Lanes = from_fn(|lane| function(place, sources.map(|it| it[lane])));
                warp.set(target, active, &values);
            }
            Ok(())
        })))
    }
}

pub fn integer(word: &str) -> Option<Integer> {
    match word.split_at_checked(1)? {
        ("p", "red") => Some(Integer { bits: 1, signed: false }),
        (kind @ ("b" | "u" | "s"), bits @ ("8" | "16" | "32" | "64")) => {
            Some(Integer { bits: bits.parse().ok()?, signed: kind == "s" })
        }
        _ => None,
    }
}

pub fn floats(word: &str) -> Option<(Float, u32)> {
    let (word, count) = word.strip_suffix("x2").map_or((word, 1), |word| (word, 2));
    let types =
        [("f16", Float::F16), ("bf16", Float::Bf16), ("f32", Float::F32), ("f64", Float::F64)];
    types.into_iter().find(|&(name, _)| name == word).map(|(_, float)| (float, count))
}
