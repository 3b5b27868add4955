//! A block's moments, between their state format and a unit's registers.

use super::{Variant, dither, position, sign_extend};
use crate::DynamicMap;
use crate::blockwise::cube as dynamic;
use crate::cube::*;
use crate::optimizer::StateFormat;
use crate::optimizer::codec::dither::{offset, unrelated};
use crate::optimizer::codec::log_span::*;
use crate::optimizer::rule::{Factors, Outcome};
use crate::special::{reciprocal, square_root};

/// How one moment is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Codec {
    Absent,
    Float,
    Dynamic(DynamicMap),
    Root,
    Ratio,
    Companded,
}

/// One of the three moments, as a variant stores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Moment {
    codec: Codec,
    /// Its place among the moments that there are, and so among a block's scales.
    index: usize,
    variant: Variant,
}

impl Variant {
    fn moment(self, present: bool, index: usize, is_second: bool) -> Moment {
        let codec = match self.state {
            _ if !present => Codec::Absent,
            StateFormat::Float32 => Codec::Float,
            StateFormat::Dynamic8 if is_second => Codec::Dynamic(DynamicMap::Unsigned),
            StateFormat::Dynamic8 => Codec::Dynamic(DynamicMap::Signed),
            _ if is_second => Codec::Root,
            _ if self.moments.second => Codec::Ratio,
            _ => Codec::Companded,
        };
        Moment { codec, index, variant: self }
    }

    fn first(self) -> Moment {
        self.moment(self.moments.first, 0, false)
    }

    fn slow(self) -> Moment {
        self.moment(self.moments.slow, 1, false)
    }

    fn second(self) -> Moment {
        self.moment(self.moments.second, self.moments.signed(), true)
    }
}

impl Moment {
    fn is_coded(&self) -> bool {
        !matches!(self.codec, Codec::Absent | Codec::Float)
    }

    fn bits(&self) -> u32 {
        self.variant.state.bits()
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
fn scale_index(#[comptime] moment: Moment) -> usize {
    let variant = comptime![moment.variant];
    let per_block = comptime![variant.state.scales_per_block(variant.moments)];
    ABSOLUTE_POS / comptime![variant.warp] * per_block + comptime![moment.index]
}

#[cube]
fn read_scale<R: Size, C: Size>(state: &State<R, C>, #[comptime] moment: Moment) -> f32 {
    if comptime![moment.is_coded()] { state.scales[scale_index(moment)] } else { 0.0f32.runtime() }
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
        let moment = comptime![variant.second()];
        let second = read_scale(state, moment);
        let mut apart = 0u32;
        if comptime![moment.codec == Codec::Root] {
            apart = stride(second, state.scales[scale_index(moment) + 1], comptime![moment.bits()]);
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
        if comptime![variant.second().codec == Codec::Root] {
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
    #[comptime] moment: Moment,
) -> Floats<R> {
    let bits = comptime![moment.bits()];
    let at = (state.padded_len * comptime![moment.index] + i) / R::value();
    let mut values = Floats::<R>::new(0.0f32);
    if comptime![moment.codec == Codec::Float] {
        values = state.floats[at];
    } else if comptime![moment.is_coded()] {
        let bytes = Vector::<u32, C>::cast_from(state.codes[at]);
        #[unroll]
        for element in 0..R::value() {
            let code = if comptime![bits == 8] {
                bytes.extract(element)
            } else {
                (bytes.extract(comptime![element / 2]) >> comptime![4 * (element % 2) as u32]) & 15
            };
            let value = if comptime![moment.codec == Codec::Root] {
                decode_root(code, scale, stride)
            } else if comptime![moment.codec == Codec::Ratio] {
                decode_ratio(sign_extend(code, bits), scale)
            } else if comptime![moment.codec == Codec::Companded] {
                decode_companded(sign_extend(code, bits), scale, bits)
            } else {
                dynamic::decode(map, code, scale)
            };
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
        if comptime![variant.second().codec == Codec::Root] {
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
        if comptime![variant.slow().codec == Codec::Ratio] {
            let (start, end) = span(&self.second, epsilon, variant);
            let apart = stride(start, end, comptime![variant.state.bits()]);
            #[unroll(variant.unrolls())]
            for run in 0..comptime![variant.runs()] {
                #[unroll]
                for element in 0..R::value() {
                    let slot = run * R::value() + element;
                    let shift = offset(dither(phase, position(run, variant), element));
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
    #[comptime] moment: Moment,
) {
    let variant = comptime![moment.variant];
    let plane = state.padded_len * comptime![moment.index];
    if comptime![moment.codec == Codec::Float] {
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
    } else if comptime![moment.is_coded()] {
        let (scale, factor) = write_scales(state, share, epsilon, moment);
        let bits = comptime![moment.bits()];
        #[unroll(variant.unrolls())]
        for run in 0..comptime![variant.runs()] {
            let first = position(run, variant);
            let mut bytes = Vector::<u32, C>::new(0u32);
            #[unroll]
            for element in 0..R::value() {
                let (value, draw) =
                    (share[run * R::value() + element], dither(phase, first, element));
                let code =
                    encode(map, value, scale, factor, draw, moment) & comptime![(1u32 << bits) - 1];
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

/// The ends of the span of a block's roots.
#[cube]
fn span(roots: &Array<f32>, epsilon: f32, #[comptime] variant: Variant) -> (f32, f32) {
    let (slots, warp) = (comptime![variant.slots()], comptime![variant.warp]);
    let end = dynamic::block_scale(roots, slots, warp);
    let mut smallest = 0u32;
    #[unroll(variant.unrolls())]
    for slot in 0..slots {
        smallest = max(smallest, smallness(roots[slot]));
    }
    (span_start(warp_max::<u32>(smallest, warp), magnitude(end), epsilon), end)
}

/// Finds and stores the block's new scales. Returns the first, and the factor that encodes by it.
///
/// Every unit has read the old ones by now, since the reduction waits for the whole warp.
#[cube]
fn write_scales<R: Size, C: Size>(
    state: &mut State<R, C>,
    share: &Array<f32>,
    epsilon: f32,
    #[comptime] moment: Moment,
) -> (f32, f32) {
    let (slots, warp) = (comptime![moment.variant.slots()], comptime![moment.variant.warp]);
    let bits = comptime![moment.bits()];
    let leads = ABSOLUTE_POS.is_multiple_of(warp);
    let (scale, factor) = if comptime![moment.codec == Codec::Root] {
        let (start, end) = span(share, epsilon, comptime![moment.variant]);
        if leads {
            state.scales[scale_index(moment) + 1] = end;
        }
        (start, 1.0 / stride(start, end, bits) as f32)
    } else {
        let largest = dynamic::block_scale(share, slots, warp);
        if comptime![moment.codec == Codec::Ratio] {
            let unit = ratio_unit(magnitude(largest), bits);
            (unit, per_unit(unit))
        } else if comptime![moment.codec == Codec::Companded] {
            let unit = companded_unit(magnitude(largest), bits);
            (unit, per_unit(unit))
        } else {
            (largest, dynamic::inverse(largest))
        }
    };
    if leads {
        state.scales[scale_index(moment)] = scale;
    }
    (scale, factor)
}

#[cube]
fn encode(
    map: &LinearView<'_, u32>,
    value: f32,
    scale: f32,
    factor: f32,
    threshold: u32,
    #[comptime] moment: Moment,
) -> u32 {
    if comptime![moment.codec == Codec::Root] {
        encode_root(value, scale, factor, offset(threshold)) as u32
    } else if comptime![moment.codec == Codec::Ratio && moment.index == 1] {
        encode_ratio(value, factor, offset(unrelated(threshold))) as u32
    } else if comptime![moment.codec == Codec::Ratio] {
        encode_ratio(value, factor, offset(threshold)) as u32
    } else if comptime![moment.codec == Codec::Companded] {
        encode_companded(value, factor, offset(threshold), comptime![moment.bits()]) as u32
    } else if comptime![moment.codec == Codec::Dynamic(DynamicMap::Signed)] {
        dynamic::encode(map, value, factor, comptime![DynamicMap::Signed.zero()])
    } else {
        dynamic::encode(map, value, factor, comptime![DynamicMap::Unsigned.zero()])
    }
}
