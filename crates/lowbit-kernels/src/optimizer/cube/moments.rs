//! A block's moments, between their state format and a unit's registers.

use lowbit_spec::StateFormat;
use lowbit_spec::rules::{Factors, Outcome};

use super::variant::{Variant, position, threshold_at};
use crate::cube::*;
use crate::optimizer::codec::stochastic::offset;
use crate::optimizer::formats::cube as codec;
use crate::optimizer::formats::log_span::codec::{rounded_root, stride};
use crate::optimizer::layout::{Moment, holds_ratios, scales_per_block};
use crate::special::{reciprocal, square_root};

/// The place of one of the three moments, which a variant may lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Place {
    is_present: bool,
    moment: Moment,
    variant: Variant,
}

impl Variant {
    fn place(self, is_present: bool, index: usize) -> Place {
        let moment = Moment { state: self.state, moments: self.moments, index };
        Place { is_present, moment, variant: self }
    }

    fn first(self) -> Place {
        self.place(self.moments.first, 0)
    }

    fn slow(self) -> Place {
        self.place(self.moments.slow, 1)
    }

    fn second(self) -> Place {
        self.place(self.moments.second, self.moments.signed())
    }

    fn holds_ratios(self) -> bool {
        holds_ratios(self.state, self.moments)
    }
}

impl Place {
    fn is_coded(&self) -> bool {
        self.is_present && self.moment.state != StateFormat::Float32
    }
}

/// A parameter's stored moments. They are flat and dense, so plain buffers will do. A run is
/// `R` floats or `C` bytes.
#[derive(CubeLaunch, CubeType)]
pub struct State<R: Size, C: Size> {
    floats: Box<[Floats<R>]>,
    codes: Box<[Vector<u8, C>]>,
    scales: Box<[f32]>,
    /// Elements per moment.
    padded_len: usize,
    pub blocks: usize,
}

#[cube]
fn scale_index(#[comptime] place: Place) -> usize {
    let variant = comptime![place.variant];
    let per_block = comptime![scales_per_block(variant.state, variant.moments)];
    ABSOLUTE_POS / comptime![variant.warp] * per_block + comptime![place.moment.index]
}

#[cube]
fn read_scale<R: Size, C: Size>(state: &State<R, C>, #[comptime] place: Place) -> f32 {
    if comptime![place.is_coded()] { state.scales[scale_index(place)] } else { 0.0f32.runtime() }
}

/// The scales that the warp's block was last stored with.
#[derive(CubeType)]
pub struct Scales {
    first: f32,
    slow: f32,
    second: f32,
    stride: u32,
}

#[cube]
impl Scales {
    pub fn read<R: Size, C: Size>(state: &State<R, C>, #[comptime] variant: Variant) -> Scales {
        let place = comptime![variant.second()];
        let second = read_scale(state, place);
        let mut apart = 0u32;
        if comptime![variant.holds_ratios()] {
            apart = stride(
                second,
                state.scales[scale_index(place) + 1],
                comptime![place.moment.state.bits()],
            );
        }
        Scales {
            first: read_scale(state, comptime![variant.first()]),
            slow: read_scale(state, comptime![variant.slow()]),
            second,
            stride: apart,
        }
    }

    /// The first, slow and second moments of the run that starts at `i`.
    pub fn decode<R: Size, C: Size>(
        &self,
        state: &State<R, C>,
        signed: &LinearView<'_, u32>,
        unsigned: &LinearView<'_, u32>,
        k: &Factors,
        i: usize,
        #[comptime] variant: Variant,
    ) -> (Floats<R>, Floats<R>, Floats<R>) {
        let apart = self.stride;
        let first = decode(state, signed, i, self.first, apart, comptime![variant.first()]);
        let slow = decode(state, signed, i, self.slow, apart, comptime![variant.slow()]);
        let second = decode(state, unsigned, i, self.second, apart, comptime![variant.second()]);
        if comptime![variant.holds_ratios()] {
            let divisor = second + Vector::new(k.last_epsilon);
            (first * divisor, slow * divisor, second * second)
        } else {
            (first, slow, second)
        }
    }
}

#[cube]
fn decode<R: Size, C: Size>(
    state: &State<R, C>,
    map: &LinearView<'_, u32>,
    i: usize,
    scale: f32,
    stride: u32,
    #[comptime] place: Place,
) -> Floats<R> {
    let bits = comptime![place.moment.state.bits()];
    let at = (state.padded_len * comptime![place.moment.index] + i) / R::value();
    let mut values = Floats::<R>::new(0.0f32);
    if comptime![place.is_present && !place.is_coded()] {
        values = state.floats[at];
    } else if comptime![place.is_coded()] {
        let bytes = Vector::<u32, C>::cast_from(state.codes[at]);
        #[unroll]
        for element in 0..R::value() {
            let code = if comptime![bits == 8] {
                bytes.extract(element)
            } else {
                (bytes.extract(comptime![element / 2]) >> comptime![4 * (element % 2) as u32]) & 15
            };
            let value = codec::decode(map, code, scale, stride, comptime![place.moment]);
            values.insert(element, value);
        }
    }
    values
}

/// A unit's new moments, in the form in which they are encoded.
#[derive(CubeType)]
pub struct Share {
    first: Array<f32>,
    slow: Array<f32>,
    second: Array<f32>,
}

#[cube]
impl Share {
    pub fn new(#[comptime] variant: Variant) -> Share {
        let slots = comptime![variant.slots()];
        Share { first: Array::new(slots), slow: Array::new(slots), second: Array::new(slots) }
    }

    pub fn clear(&mut self, slot: usize) {
        self.first[slot] = 0.0;
        self.slow[slot] = 0.0;
        self.second[slot] = 0.0;
    }

    /// Keeps an element's moments, and returns the direction of its update.
    pub fn keep(
        &mut self,
        slot: usize,
        k: &Factors,
        new: Outcome,
        #[comptime] variant: Variant,
    ) -> f32 {
        let root = square_root(new.3);
        let share = reciprocal(root + k.epsilon);
        self.slow[slot] = new.2;
        if comptime![variant.holds_ratios()] {
            self.first[slot] = new.1 * share;
            self.second[slot] = root;
        } else {
            self.first[slot] = new.1;
            self.second[slot] = new.3;
        }
        if comptime![variant.moments.second] { new.0 * share } else { new.0 }
    }

    pub fn encode<R: Size, C: Size>(
        &mut self,
        state: &mut State<R, C>,
        signed: &LinearView<'_, u32>,
        unsigned: &LinearView<'_, u32>,
        epsilon: f32,
        phase: u32,
        #[comptime] variant: Variant,
    ) {
        // The slow moment goes last, when the first has given up its registers.
        store(state, signed, &self.first, epsilon, phase, comptime![variant.first()]);
        store(state, unsigned, &self.second, epsilon, phase, comptime![variant.second()]);
        if comptime![variant.moments.slow && variant.holds_ratios()] {
            let (slots, warp) = (comptime![variant.slots()], comptime![variant.warp]);
            let (start, _, end) = codec::scales(
                &self.second,
                epsilon,
                slots,
                warp,
                comptime![variant.second().moment],
            );
            let apart = stride(start, end, comptime![variant.state.bits()]);
            #[unroll(variant.unrolls())]
            for run in 0..comptime![variant.runs()] {
                #[unroll]
                for element in 0..R::value() {
                    let slot = run * R::value() + element;
                    let shift = offset(threshold_at(phase, position(run, variant), element));
                    self.slow[slot] /=
                        rounded_root(self.second[slot], start, apart, shift) + epsilon;
                }
            }
        }
        store(state, signed, &self.slow, epsilon, phase, comptime![variant.slow()]);
    }
}

#[cube]
fn store<R: Size, C: Size>(
    state: &mut State<R, C>,
    map: &LinearView<'_, u32>,
    share: &Array<f32>,
    epsilon: f32,
    phase: u32,
    #[comptime] place: Place,
) {
    let variant = comptime![place.variant];
    let plane = state.padded_len * comptime![place.moment.index];
    if comptime![place.is_present && !place.is_coded()] {
        #[unroll(variant.unrolls())]
        for run in 0..comptime![variant.runs()] {
            let mut values = Floats::<R>::empty();
            #[unroll]
            for element in 0..R::value() {
                values.insert(element, share[run * R::value() + element]);
            }
            if position(run, variant) < state.padded_len {
                state.floats[(plane + position(run, variant)) / R::value()] = values;
            }
        }
    } else if comptime![place.is_coded()] {
        let (slots, warp) = (comptime![variant.slots()], comptime![variant.warp]);
        let moment = comptime![place.moment];
        let (scale, factor, end) = codec::scales(share, epsilon, slots, warp, moment);
        // Every unit has read the old scales by now, since the reduction waits for the whole warp.
        if ABSOLUTE_POS.is_multiple_of(warp) {
            state.scales[scale_index(place)] = scale;
            if comptime![moment.is_second() && variant.holds_ratios()] {
                state.scales[scale_index(place) + 1] = end;
            }
        }
        let bits = comptime![place.moment.state.bits()];
        #[unroll(variant.unrolls())]
        for run in 0..comptime![variant.runs()] {
            let first = position(run, variant);
            let mut bytes = Vector::<u32, C>::new(0u32);
            #[unroll]
            for element in 0..R::value() {
                let (value, draw) =
                    (share[run * R::value() + element], threshold_at(phase, first, element));
                let code = codec::encode(map, value, scale, factor, draw, moment)
                    & comptime![(1u32 << bits) - 1];
                let byte = comptime![element * bits as usize / 8];
                bytes.insert(
                    byte,
                    bytes.extract(byte) | code << comptime![element as u32 * bits % 8],
                );
            }
            if first < state.padded_len {
                state.codes[(plane + first) / R::value()] = Vector::cast_from(bytes);
            }
        }
    }
}
