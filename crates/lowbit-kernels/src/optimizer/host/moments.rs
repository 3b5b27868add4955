//! A strip's moments: decoded, advanced by the rule and encoded again.
//!
//! Each rule gets its own loops, in which the moments that it lacks fold away.

use std::ops::Range;

use super::group::{Group, lanes};
use super::strip::Buffer;
use super::{Run, log_span};
use crate::DynamicMap::{Signed, Unsigned};
use crate::blockwise::host as dynamic;
use crate::host::cpu::Cpu;
use crate::optimizer::layout::GROUP;
use crate::optimizer::rule::{self, Factors, Formula, Outcome};
use crate::optimizer::{StateFormat, Update};

/// A rule as a type, so that its moments are constants.
pub trait Rule {
    /// How many signed moments come before the second one.
    const SIGNED: usize;
    const HAS_SECOND: bool;
    /// Whether the numerator is the first moment, so that one division does for both.
    const FOLLOWS_FIRST: bool;
    const APPLY: fn(&Factors, f32, f32, f32, f32) -> Outcome;
}

macro_rules! rules {
    ($($name:ident($apply:ident): signed $signed:literal, second $second:literal;)+) => {$(
        struct $name;

        impl Rule for $name {
            const SIGNED: usize = $signed;
            const HAS_SECOND: bool = $second;
            const FOLLOWS_FIRST: bool = matches!(Formula::$name, Formula::Adam);
            const APPLY: fn(&Factors, f32, f32, f32, f32) -> Outcome = rule::$apply;
        }
    )+};
}

rules! {
    Adam(adam): signed 1, second true;
    AdEMAMix(ademamix): signed 2, second true;
    Lion(lion): signed 1, second false;
    Momentum(momentum): signed 1, second false;
    MeanSquare(mean_square): signed 0, second true;
}

/// One strip, on its way through the rule.
pub struct Strip<'a> {
    pub k: Factors,
    /// The moments that there are, in order, as values or codes.
    pub stored: [&'a mut [u8]; 3],
    pub scales: &'a mut [f32],
    pub blocks: Blocks,
    /// The dither of the other moments, and of the slow one.
    pub offsets: [&'a [Group<f32>]; 2],
    /// Comes in as the gradient, and goes out as the direction of the update.
    pub drive: &'a mut [Group<f32>],
    /// Room for the new moments.
    pub new: [&'a mut [Group<f32>]; 3],
    /// As they are stored. The longest loops prefetch what follows these.
    pub grad: &'a [u8],
    pub weight: &'a [u8],
}

/// How a strip divides into blocks.
#[derive(Clone, Copy)]
pub struct Blocks {
    groups: usize,
    groups_per_block: usize,
}

impl Blocks {
    /// The groups of each block, with its `count` scales.
    #[inline(always)]
    pub fn with(
        self,
        scales: &mut [f32],
        count: usize,
    ) -> impl Iterator<Item = (Range<usize>, &mut [f32])> {
        let start = move |block: usize| self.groups.min(block * self.groups_per_block);
        let blocks = scales.chunks_exact_mut(count).enumerate();
        blocks.map(move |(block, scales)| (start(block)..start(block + 1), scales))
    }
}

/// Turns the gradient in `drive` into the direction of the update, and stores the new moments.
pub fn advance(
    cpu: impl Cpu,
    update: &Update,
    offsets: [&[Group<f32>]; 2],
    run: &mut Run,
    drive: &mut [Group<f32>],
    [first, second, third]: &mut [Buffer; 3],
) {
    let ([a, b, c], len, state) = (&mut run.moments, drive.len(), update.layout.state);
    let strip = Strip {
        k: update.factors,
        stored: [a, b, c],
        scales: run.scales,
        blocks: Blocks { groups: len, groups_per_block: update.layout.block_size / GROUP },
        offsets,
        drive,
        grad: run.grad,
        weight: run.weight,
        new: [&mut first[..len], &mut second[..len], &mut third[..len]],
    };
    match update.formula {
        // Plain gradient descent: the gradient is the direction.
        _ if update.layout.moments.count() == 0 => {}
        Formula::Adam => strip.advance::<Adam>(cpu, state),
        Formula::AdEMAMix => strip.advance::<AdEMAMix>(cpu, state),
        Formula::Lion => strip.advance::<Lion>(cpu, state),
        Formula::Momentum => strip.advance::<Momentum>(cpu, state),
        Formula::MeanSquare => strip.advance::<MeanSquare>(cpu, state),
    }
}

impl Strip<'_> {
    fn advance<R: Rule>(self, cpu: impl Cpu, state: StateFormat) {
        match state {
            StateFormat::Float32 => cpu.run(
                #[inline(always)]
                || self.float::<R>(),
            ),
            StateFormat::Dynamic8 => cpu.run(
                #[inline(always)]
                || self.dynamic::<R>(),
            ),
            StateFormat::LogSpan8 => log_span::advance::<R>(cpu, self, 8),
            StateFormat::LogSpan4 => log_span::advance_packed::<R>(cpu, self),
        }
    }

    #[inline(always)]
    fn float<R: Rule>(self) {
        // An absent moment is empty, and not aligned.
        let values = |bytes| bytemuck::try_cast_slice_mut(bytes).unwrap_or_default();
        apply::<R>(&self.k, self.drive, self.stored.map(values));
    }

    #[inline(always)]
    fn dynamic<R: Rule>(self) {
        let Self { k, stored, scales, blocks, drive, mut new, .. } = self;
        let map = |at| if at < R::SIGNED { Signed } else { Unsigned };
        for (groups, scales) in blocks.with(scales, R::SIGNED + usize::from(R::HAS_SECOND)) {
            let bytes = || groups.start * GROUP..groups.end * GROUP;
            let mut new = new.each_mut().map(|values| &mut values[groups.clone()]);
            for (at, &scale) in scales.iter().enumerate() {
                dynamic::decode(map(at), &stored[at][bytes()], scale, new[at].as_flattened_mut());
            }
            apply::<R>(&k, &mut drive[groups.clone()], new.each_mut().map(|values| &mut **values));
            for (at, scale) in scales.iter_mut().enumerate() {
                *scale = dynamic::encode(map(at), new[at].as_flattened(), &mut stored[at][bytes()]);
            }
        }
    }
}

/// Where the first, slow and second moment are stored, for those that there are.
#[inline(always)]
fn places<R: Rule>() -> [Option<usize>; 3] {
    [(R::SIGNED > 0).then_some(0), (R::SIGNED > 1).then_some(1), R::HAS_SECOND.then_some(R::SIGNED)]
}

/// Advances FP32 moments in place.
#[inline(always)]
fn apply<R: Rule>(k: &Factors, drive: &mut [Group<f32>], moments: [&mut [Group<f32>]; 3]) {
    let places = places::<R>();
    for (index, drive) in drive.iter_mut().enumerate() {
        let mut values = places.map(|place| place.map_or([0.0; GROUP], |at| moments[at][index]));
        let [first, slow, second] = &mut values;
        *drive = lanes(|i| {
            let numerator;
            (numerator, first[i], slow[i], second[i]) =
                R::APPLY(k, drive[i], first[i], slow[i], second[i]);
            if R::HAS_SECOND { numerator / (second[i].sqrt() + k.epsilon) } else { numerator }
        });
        for (place, values) in places.into_iter().zip(values) {
            if let Some(at) = place {
                moments[at][index] = values;
            }
        }
    }
}
