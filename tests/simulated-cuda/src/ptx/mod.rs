//! An interpreter for PTX. [`parse`] cuts the text into statements, [`decode`] turns each into a
//! closure over a warp's registers, and [`warp`] takes the lanes through those.

mod access;
mod asynchronous;
mod convert;
mod decode;
mod floats;
mod integers;
mod lanes;
mod parse;
mod shared;
mod tensor_cores;
#[cfg(test)]
mod tests;
mod warp;

use std::ops::Range;

use access::Spaces;
use decode::{Code, SPECIAL_REGISTERS};
pub use parse::{Operand, Statement};
use shared::Shared;
use warp::{Lanes, Warp};

use crate::Outcome;
use crate::card::{DEFAULT_SHARED, LARGEST_BLOCK, LARGEST_GRID, MOST_THREADS, WARP};
use crate::memory::Memory;

const MOST_PARAMETER_BYTES: usize = 4096;

pub struct Kernel {
    pub name: String,
    /// Of the ISA: 87 is 8.7.
    pub version: u32,
    pub target: String,
    /// Where each lies among the bytes of all.
    pub parameters: Vec<Range<usize>>,
    /// The most dynamic shared memory that a launch may take.
    pub most_shared: usize,
    required_block: Option<[u32; 3]>,
    code: Code,
}

pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: usize,
    pub parameters: Vec<u8>,
}

/// Register files that no warp is using. Like a card's, they hold what the last one left.
pub type Spares = Vec<Vec<Lanes>>;

fn coordinates(index: u64, sizes: [u32; 3]) -> [u64; 3] {
    let [x, y, _] = sizes.map(u64::from);
    [index % x, index / x % y, index / x / y]
}

impl Kernel {
    pub fn new(text: &str) -> Outcome<Self> {
        let text = parse::without_comments(text);
        let mut module = parse::module(&text)?;
        crate::plant::plant_in(&mut module.body);
        let code = Code::new(&module).map_err(|fault| format!("{}: {fault}", module.name))?;
        Ok(Self {
            name: module.name.to_owned(),
            version: module.version,
            target: module.target.to_owned(),
            parameters: code.parameters.clone(),
            most_shared: DEFAULT_SHARED,
            required_block: module.required_block,
            code,
        })
    }

    fn check(&self, &Launch { grid, block, shared, ref parameters }: &Launch) -> Outcome {
        let is_within = |sizes: [u32; 3], limits: [u32; 3]| {
            sizes.iter().zip(limits).all(|(size, limit)| (1..=limit).contains(size))
        };
        require!(is_within(grid, LARGEST_GRID), "a grid of {grid:?} is past the limits");
        let fits = is_within(block, LARGEST_BLOCK) && block.iter().product::<u32>() <= MOST_THREADS;
        require!(fits, "a block of {block:?} is past the limits");
        require!(self.required_block.is_none_or(|it| it == block), "it needs another block");
        require!(shared <= self.most_shared, "{shared} bytes of shared memory are past its limit");
        require!(parameters.len() <= MOST_PARAMETER_BYTES, "its parameters are past the limit");
        Ok(())
    }

    /// Runs the blocks in turn, and returns how many instructions their warps took.
    pub fn run(&self, launch: &Launch, memory: &mut Memory, spares: &mut Spares) -> Outcome<u64> {
        self.check(launch)?;
        let mut spaces = Spaces {
            global: memory,
            shared: Shared::new(launch.shared),
            parameters: &launch.parameters,
            constants: &self.code.tables,
        };
        let mut instructions = 0;
        for block in 0..launch.grid.iter().map(|&size| u64::from(size)).product() {
            spaces.shared.start_block();
            let place = coordinates(block, launch.grid);
            let count = self.run_block(launch, place, &mut spaces, spares);
            instructions += count.map_err(|fault| format!("in block {place:?}, {fault}"))?;
        }
        Ok(instructions)
    }

    /// Takes each warp in turn as far as the next barrier.
    fn run_block(
        &self,
        launch: &Launch,
        place: [u64; 3],
        spaces: &mut Spaces,
        spares: &mut Spares,
    ) -> Outcome<u64> {
        let threads = launch.block.iter().product::<u32>() as usize;
        let mut unstarted = (0..threads).step_by(WARP);
        let (mut ready, mut waiting) = (Vec::new(), Vec::<(usize, Warp)>::new());
        let mut instructions = 0;
        loop {
            let start = |first| self.start(launch, place, first..threads.min(first + WARP), spares);
            let Some(mut warp) = unstarted.next().map(start).or_else(|| ready.pop()) else {
                let Some(&(barrier, _)) = waiting.first() else { return Ok(instructions) };
                require!(
                    waiting.iter().all(|it| it.0 == barrier),
                    "warps wait at different barriers"
                );
                spaces.shared.block_barrier();
                ready.extend(waiting.drain(..).rev().map(|(_, warp)| warp));
                continue;
            };
            let stop = warp.run(&self.code.instructions, spaces, &mut instructions)?;
            warp.under_way.check_at_barrier()?;
            match stop {
                Some(barrier) => waiting.push((barrier, warp)),
                None => spares.push(warp.registers),
            }
        }
    }

    fn start(
        &self,
        launch: &Launch,
        place: [u64; 3],
        threads: Range<usize>,
        spares: &mut Spares,
    ) -> Warp {
        let mut registers = spares.pop().unwrap_or_default();
        registers.resize(registers.len().max(self.code.registers), [warp::UNDEFINED; WARP]);
        for lane in 0..threads.len() {
            let thread = coordinates((threads.start + lane) as u64, launch.block);
            let sizes = [launch.block, launch.grid].map(|sizes| sizes.map(u64::from));
            let values = [thread, sizes[0], place, sizes[1]].into_iter().flatten();
            let special = registers[..SPECIAL_REGISTERS.len()].iter_mut();
            for (register, value) in special.zip(values.chain([lane as u64])) {
                register[lane] = value;
            }
        }
        for &(register, value) in &self.code.immediates {
            registers[register] = [value; WARP];
        }
        Warp::new(registers, threads, self.code.local_bytes)
    }
}
