//! The device's update. A warp takes one block, and each of its units every `warp`-th run of
//! elements, which it loads at once. The new moments wait in registers until the warp has found
//! the block's scales.

pub mod gate;
mod moments;
pub mod variant;
pub mod vectors;

use burn::tensor::DType;
use lowbit_spec::rules::cube::apply;
use lowbit_spec::rules::{Factors, FactorsLaunch, descend};
use lowbit_spec::{BLOCK_SIZES, StateFormat, WeightFormat};

use super::codec::weight::{Resolution, current, join, noise, round, split};
use super::{Member, Update};
use crate::DynamicMap;
use crate::blockwise::cube::table;
use crate::cube::*;
use moments::{Scales, Share, State, StateLaunch};
use variant::{Variant, position, sign_extend, threshold_at};

/// The run from `first` on, with zeros past the tensor's end. `N` is `R`, or else 1.
#[cube]
fn read_run<X: Float, N: Size, R: Size>(
    x: &LinearView<'_, Vector<X, N>>,
    first: usize,
) -> Floats<R> {
    let width = N::value();
    let length = R::value();
    let mut run = Floats::<R>::new(0.0f32);
    #[unroll]
    for part in 0..comptime![length / width] {
        if x.is_in_bounds(first / width + part) {
            let values = widen(x.read(first / width + part));
            #[unroll]
            for element in 0..width {
                run.insert(comptime![part * width + element], values.extract(element));
            }
        }
    }
    run
}

#[cube]
fn write_run<X: Float, N: Size, R: Size>(
    x: &mut LinearViewMut<'_, Vector<X, N>>,
    first: usize,
    run: Floats<R>,
) {
    let width = N::value();
    let length = R::value();
    #[unroll]
    for part in 0..comptime![length / width] {
        let mut values = Floats::<N>::empty();
        #[unroll]
        for element in 0..width {
            values.insert(element, run.extract(comptime![part * width + element]));
        }
        if x.is_in_bounds(first / width + part) {
            x.write(first / width + part, Vector::cast_from(values));
        }
    }
}

/// A weight with the digits that its format keeps beside it.
#[cube]
fn precise(weight: f32, master: f32, correction: u32, #[comptime] variant: Variant) -> f32 {
    let resolution = comptime![Resolution::of(variant.dtype)];
    if comptime![variant.has_master()] {
        current(
            weight,
            master,
            comptime![resolution.dropped],
            comptime![resolution.smallest_normal],
        )
    } else if comptime![variant.weights == WeightFormat::Corrected] {
        join(weight, sign_extend(correction, 8u32), comptime![resolution.dropped])
    } else {
        weight
    }
}

/// The weight to store for `value`, and its correction.
#[cube]
fn rounded(value: f32, draw: u32, #[comptime] variant: Variant) -> (f32, u32) {
    let dropped = comptime![Resolution::of(variant.dtype).dropped];
    let mut weight = value;
    let mut correction = 0u32;
    if comptime![variant.weights == WeightFormat::Corrected] {
        let smallest_normal = comptime![Resolution::of(variant.dtype).smallest_normal];
        let parts = split(value, noise(draw, comptime![dropped - 8]), dropped, smallest_normal);
        weight = parts.0;
        correction = (parts.1 & 0xff) as u32;
    } else if comptime![variant.weights == WeightFormat::Stochastic] {
        weight = round(value, noise(draw, dropped), dropped);
    }
    (weight, correction)
}

#[cube(launch, address_type = "dynamic")]
fn optimizer_kernel<W: Float, G: Float, N: Size, R: Size, C: Size>(
    mut weight: LinearViewMut<'_, Vector<W, N>>,
    grad: LinearView<'_, Vector<G, N>>,
    master: &mut [Floats<R>],
    corrections: &mut [Vector<u8, R>],
    state: &mut State<R, C>,
    map_signed: LinearView<'_, u32>,
    map_unsigned: LinearView<'_, u32>,
    gate: ComptimeOption<Box<[f32]>>,
    k: Factors,
    phase: u32,
    #[comptime] variant: Variant,
    #[define(W, G)] _types: [ElemType; 2],
) {
    let (factor, is_shut) = gate::through(&gate, k.gradient);
    if ABSOLUTE_POS / comptime![variant.warp] >= state.blocks || is_shut {
        terminate!();
    }

    let corrected = comptime![variant.weights == WeightFormat::Corrected];
    let scales = Scales::read::<R, C>(&*state, variant);
    let mut share = Share::new(variant);
    let width = N::value();

    #[unroll(variant.unrolls())]
    for run in 0..comptime![variant.runs()] {
        let first = position(run, variant);
        // Past the weight's end the state is zero, as it is past its own.
        #[unroll]
        for element in 0..R::value() {
            share.clear(run * R::value() + element);
        }
        if weight.is_in_bounds(first / width) {
            let mut values = read_run::<W, N, R>(&weight.as_read(), first);
            let grads = read_run::<G, N, R>(&grad, first);
            let mut masters = Floats::<R>::new(0.0f32);
            let mut bytes = Vector::<u32, R>::new(0u32);
            if comptime![variant.has_master()] {
                masters = master[first / R::value()];
            } else if corrected {
                bytes = Vector::cast_from(corrections[first / R::value()]);
            }
            let old =
                scales.decode::<R, C>(&*state, &map_signed, &map_unsigned, &k, first, variant);

            #[unroll]
            for element in 0..R::value() {
                if comptime![element < width] || weight.is_in_bounds(first + element) {
                    let value = precise(
                        values.extract(element),
                        masters.extract(element),
                        bytes.extract(element),
                        variant,
                    );
                    let gradient = fma(k.l2, value, grads.extract(element) * factor);
                    let before =
                        (old.0.extract(element), old.1.extract(element), old.2.extract(element));
                    let new = apply(&k, gradient, before, comptime![variant.formula]);
                    let slot = run * R::value() + element;
                    let value = descend(&k, value, share.keep(slot, &k, new, variant));
                    let (stored, byte) =
                        rounded(value, threshold_at(phase, first, element), variant);
                    values.insert(element, stored);
                    if comptime![variant.has_master()] {
                        masters.insert(element, value);
                    } else if corrected {
                        bytes.insert(element, byte);
                    }
                }
            }

            if comptime![variant.has_master()] {
                master[first / R::value()] = masters;
            } else if corrected {
                corrections[first / R::value()] = Vector::cast_from(bytes);
            }
            write_run::<W, N, R>(&mut weight, first, values);
        }
    }
    share.encode::<R, C>(state, &map_signed, &map_unsigned, k.epsilon, phase, variant);
}

fn launch_factors(k: Factors) -> FactorsLaunch {
    FactorsLaunch::new(
        k.gradient,
        k.l2,
        k.first_keep,
        k.first_gain,
        k.slow_keep,
        k.slow_gain,
        k.second_keep,
        k.second_gain,
        k.first_share,
        k.other_share,
        k.epsilon,
        k.last_epsilon,
        k.step_size,
        k.weight_keep,
    )
}

/// Updates members in place, behind the factor of a gate if there is one.
pub type Launch = fn(Vec<Member<CubeTensor>>, Option<&CubeTensor>) -> Vec<Member<CubeTensor>>;

/// A launch for each member.
pub fn update_each(
    members: Vec<Member<CubeTensor>>,
    gate: Option<&CubeTensor>,
) -> Vec<Member<CubeTensor>> {
    members.into_iter().map(|member| update(member, gate)).collect()
}

fn update(member: Member<CubeTensor>, gate: Option<&CubeTensor>) -> Member<CubeTensor> {
    let Member { weight, grad, parts, update } = member;
    let Update { layout, factors, phase, .. } = update;
    let (weight, parts) = (exclusive(weight), parts.map(|part| part.map(exclusive)));
    // The kernel is compiled without the code that would touch a stand-in.
    let stand_in = empty(&weight, [8], DType::F32);
    let [master, corrections, floats, codes, scales] =
        parts.each_ref().map(|part| part.as_ref().unwrap_or(&stand_in).clone().into_buffer_arg());

    // With no scales to share, one run for each unit keeps the kernel small.
    let (widest, plane) = (widest_vector(&weight.client), warp_size(&weight.client));
    let block_size =
        if layout.state == StateFormat::Float32 { widest * plane } else { layout.block_size };
    let blocks = layout.len.div_ceil(block_size);
    let warp = plane.min(block_size / 2);
    let run = widest.min(block_size / warp);
    let variant = Variant::new(&update, block_size, warp, run);
    // The largest blocks fill the registers, and ptxas would spill to fit one more large cube.
    let mut grid = if warp > 1 && block_size == *BLOCK_SIZES.end() {
        Grid::cubes(blocks.div_ceil(2), 2 * warp, &[&weight, &grad])
    } else {
        Grid::new(blocks, warp, &[&weight, &grad])
    };
    // Moments are indexed by element, which for 4-bit codes goes beyond their buffer's length.
    let reach = blocks * block_size * layout.moments.count().max(1);
    grid.address = grid.address.max(AddressType::from_len(reach));
    launch!(optimizer_kernel[grid](
        if vector_width(&[&weight, &grad]) >= run { run } else { 1 },
        run,
        variant.code_bytes(),
        view(&weight),
        view(&grad),
        master,
        corrections,
        StateLaunch::new(floats, codes, scales, layout.padded_len(), blocks),
        view(&table(DynamicMap::Signed, &grad)),
        view(&table(DynamicMap::Unsigned, &grad)),
        gate.map(buffer).into(),
        launch_factors(factors),
        phase,
        variant,
        [element(&weight), element(&grad)],
    ));
    Member { weight, grad, parts, update }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    use lowbit_spec::rules::{AdEMAMixConfig, AdamWConfig, RuleConfig, SgdConfig};

    use super::Layout;

    let (adam, largest) = (AdamWConfig::new().into(), AdEMAMixConfig::new().into());
    let mut rules = RuleConfig::all();
    rules.dedup_by_key(|rule| rule.formula());
    // The order decides which strides a variant meets. In another, two rare ones spill up to 8 bytes.
    rules.sort_by_key(|rule| rule.moments().count() < 2);
    let mut states: Vec<_> = StateFormat::ALL.iter().map(|&(_, state)| state).collect();
    states.sort_by_key(|&it| (it == StateFormat::Float32, it == StateFormat::Dynamic8));
    let weights = [
        (DType::F16, WeightFormat::Corrected),
        (DType::F32, WeightFormat::Master),
        (DType::BF16, WeightFormat::Stochastic),
        (DType::F16, WeightFormat::Master),
        (DType::BF16, WeightFormat::Corrected),
        (DType::BF16, WeightFormat::Master),
    ];
    // Every rule with every state format, while the weight formats take turns; then the default
    // with each of those; then the blocks that need the fewest and the most registers.
    let states = || states.iter().copied();
    let pairs = rules.into_iter().flat_map(|rule| states().map(move |state| (rule, state)));
    let plain = (SgdConfig::new().with_momentum(0.0).into(), StateFormat::Float32);
    let quantized = states().filter(|&state| state != StateFormat::Float32);
    let variants = (pairs
        .zip(weights.into_iter().cycle())
        .map(|(pair, weights)| (pair, weights, 256)))
    .chain(weights[1..].iter().map(|&weights| ((adam, StateFormat::LogSpan8), weights, 256)))
    .chain([(plain, weights[0], 256)])
    .chain([((adam, StateFormat::LogSpan4), weights[0], *BLOCK_SIZES.start())])
    .chain(quantized.map(|state| ((largest, state), weights[0], *BLOCK_SIZES.end())));

    for ((rule, state), (dtype, weights), block_size) in gpu.share(variants) {
        let (shape, moments) = ([3072, 768], rule.moments());
        if !state.suits(moments) {
            continue;
        }
        let layout = Layout {
            len: 3072 * 768,
            dtype,
            moments,
            state,
            block_size,
            weights,
            factored: false,
            columns: 0,
        };
        let parts = layout.map_parts(|part, len| gpu.tensor([len], part.dtype()));
        let update =
            Update { layout, formula: rule.formula(), factors: Factors::default(), phase: 0 };
        let [weight, grad] = [(); 2].map(|()| gpu.tensor(shape, dtype));
        let gate = gpu.tensor([1], DType::F32);
        update_each(vec![Member { weight, grad, parts, update }], Some(&gate));
    }
});
