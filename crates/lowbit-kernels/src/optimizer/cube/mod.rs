//! The device's update. A team takes one block, and each of its units every `team`-th pair of
//! elements. The new moments wait in registers until the team has found the block's scales.

mod moments;

use burn::tensor::DType;

use super::codec::dither::threshold;
use super::codec::weight::{Resolution, current, join, noise, round, split};
use super::layout::GROUP;
use super::rule::{self, Factors, FactorsLaunch, Formula, Outcome, descend};
use super::{
    Layout, Moments, OptimizerKernels, Remainder, StateFormat, Stored, Update, WeightFormat,
};
use crate::DynamicMap;
use crate::blockwise::cube::{fits_registers, table};
use crate::cube::*;
use moments::{Scales, Share, State, StateLaunch};

/// All that the kernel is specialised on, beside the types of its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Variant {
    formula: Formula,
    moments: Moments,
    state: StateFormat,
    dtype: DType,
    weights: WeightFormat,
    block_size: usize,
    team: usize,
}

impl Variant {
    /// Elements per unit.
    fn slots(&self) -> usize {
        self.block_size / self.team
    }

    fn unrolls(&self) -> bool {
        fits_registers(self.slots(), self.team)
    }

    fn has_master(&self) -> bool {
        self.weights == WeightFormat::Master && self.dtype != DType::F32
    }
}

/// Where element `slot` of this unit's share lies in the parameter. A unit takes whole pairs,
/// since two 4-bit codes share a byte.
#[cube]
fn position(slot: usize, #[comptime] variant: Variant) -> usize {
    let team = comptime![variant.team];
    let block = ABSOLUTE_POS / team * comptime![variant.block_size];
    block + (slot / 2 * team + ABSOLUTE_POS % team) * 2 + slot % 2
}

/// A byte as a two's complement number of `bits` bits.
#[cube]
fn sign_extend(code: u32, #[comptime] bits: u32) -> i32 {
    let sign = comptime![1u32 << (bits - 1)];
    (code ^ sign) as i32 - comptime![sign as i32]
}

#[cube]
fn apply(k: &Factors, grad: f32, old: (f32, f32, f32), #[comptime] formula: Formula) -> Outcome {
    match formula {
        Formula::Adam => rule::adam(k, grad, old.0, old.1, old.2),
        Formula::AdEMAMix => rule::ademamix(k, grad, old.0, old.1, old.2),
        Formula::Lion => rule::lion(k, grad, old.0, old.1, old.2),
        Formula::Momentum => rule::momentum(k, grad, old.0, old.1, old.2),
        Formula::MeanSquare => rule::mean_square(k, grad, old.0, old.1, old.2),
    }
}

#[cube(launch, address_type = "dynamic")]
fn optimizer_kernel<W: Float, G: Float>(
    mut weight: LinearViewMut<'_, W>,
    grad: LinearView<'_, G>,
    master: &mut [f32],
    corrections: &mut [u8],
    state: &mut State,
    map_signed: LinearView<'_, u32>,
    map_unsigned: LinearView<'_, u32>,
    k: Factors,
    phase: u32,
    #[comptime] variant: Variant,
    #[define(W, G)] _types: [ElemType; 2],
) {
    if ABSOLUTE_POS / comptime![variant.team] >= state.blocks {
        terminate!();
    }
    let dropped = comptime![Resolution::of(variant.dtype).dropped];
    let smallest_normal = comptime![Resolution::of(variant.dtype).smallest_normal];
    let corrected = comptime![variant.weights == WeightFormat::Corrected];
    let scales = Scales::read(&*state, variant);
    let mut share = Share::new(variant);

    #[unroll(variant.unrolls())]
    for slot in 0..comptime![variant.slots()] {
        let i = position(slot, variant);
        // Past the weight's end the state is zero, as it is past its own.
        share.clear(slot);
        if weight.is_in_bounds(i) {
            let mut value = f32::cast_from(weight.read(i));
            if comptime![variant.has_master()] {
                value = current(value, master[i], dropped, smallest_normal);
            } else if corrected {
                value = join(value, sign_extend(corrections[i] as u32, 8u32), dropped);
            }
            let gradient = fma(k.l2, value, f32::cast_from(grad.read(i)) * k.gradient);
            let old = scales.decode(&*state, &map_signed, &map_unsigned, &k, i, variant);
            let new = apply(&k, gradient, old, comptime![variant.formula]);
            value = descend(&k, value, share.keep(slot, &k, new, variant));

            if comptime![variant.has_master()] {
                master[i] = value;
            } else if corrected {
                let noise = noise(threshold(phase, i), comptime![dropped - 8]);
                let parts = split(value, noise, dropped, smallest_normal);
                value = parts.0;
                corrections[i] = (parts.1 & 0xff) as u8;
            } else if comptime![variant.weights == WeightFormat::Stochastic] {
                value = round(value, noise(threshold(phase, i), dropped), dropped);
            }
            weight.write(i, W::cast_from(value));
        }
    }
    share.encode(state, &map_signed, &map_unsigned, k.epsilon, phase, variant);
}

impl OptimizerKernels for CubeBackend {
    fn update_parameter(
        weight: CubeTensor,
        remainder: Remainder<Self>,
        moments: Stored<Self>,
        grad: CubeTensor,
        update: Update,
    ) -> (CubeTensor, Remainder<Self>, Stored<Self>) {
        let Update { layout, formula, factors: k, phase } = update;
        let Layout { dtype, state, weights, .. } = layout;
        let weight = exclusive(weight);
        let (remainder, moments) = (remainder.map(exclusive), moments.map(exclusive));
        // The kernel is compiled without the code that would touch a stand-in.
        let absent = |dtype| empty(&weight, [4], dtype);
        let (master, corrections) = match &remainder {
            Remainder::None => (absent(DType::F32), absent(DType::U8)),
            Remainder::Master { master } => (master.clone(), absent(DType::U8)),
            Remainder::Corrections { corrections } => (absent(DType::F32), corrections.clone()),
        };
        let (floats, codes) = match &moments {
            Stored::None => (absent(DType::F32), absent(DType::U8)),
            Stored::Float { moments } => (moments.clone(), absent(DType::U8)),
            Stored::Coded { codes, scales } => (scales.clone(), codes.clone()),
        };

        // With no scales to share, a small block keeps the kernel small.
        let block_size = if state == StateFormat::Float32 { 2 * GROUP } else { layout.block_size };
        let blocks = layout.len.div_ceil(block_size);
        let team = team_size(&weight.client).min(block_size / 2);
        let mut grid = Grid::new(blocks, team, &[&weight, &grad]);
        // Moments are indexed by element, which for 4-bit codes goes beyond their buffer's length.
        let reach = blocks * block_size * layout.moments.count().max(1);
        grid.address = grid.address.max(AddressType::from_len(reach));
        optimizer_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&weight),
            view(&grad),
            master.into_buffer_arg(),
            corrections.into_buffer_arg(),
            StateLaunch::new(
                floats.into_buffer_arg(),
                codes.into_buffer_arg(),
                layout.padded_len(),
                blocks,
            ),
            view(&table(DynamicMap::Signed, &grad)),
            view(&table(DynamicMap::Unsigned, &grad)),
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
            ),
            phase,
            Variant { formula, moments: layout.moments, state, dtype, weights, block_size, team },
            [element(&weight), element(&grad)],
        );
        (weight, remainder, moments)
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    use super::layout::Part;
    use super::{BLOCK_SIZES, Rule};

    let (betas, epsilon) = ([0.9, 0.95], 1e-8);
    let adam = Rule::Adam { betas, epsilon };
    let largest =
        Rule::AdEMAMix { betas: [0.9; 3], alpha: 5.0, epsilon, alpha_warmup: 0, beta_3_warmup: 0 };
    let rules = [
        adam,
        largest,
        Rule::Lion { betas },
        Rule::Sgd { momentum: 0.9, nesterov: true },
        Rule::Adagrad { epsilon },
    ];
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
    let states =
        [StateFormat::LogSpan8, StateFormat::LogSpan4, StateFormat::Dynamic8, StateFormat::Float32];
    let pairs = rules.into_iter().flat_map(|rule| states.map(|state| (rule, state)));
    let variants = (pairs
        .zip(weights.into_iter().cycle())
        .map(|(pair, weights)| (pair, weights, 256)))
    .chain(weights[1..].iter().map(|&weights| ((adam, states[0]), weights, 256)))
    .chain([((Rule::Sgd { momentum: 0.0, nesterov: false }, states[3]), weights[0], 256)])
    .chain([((adam, states[1]), weights[0], *BLOCK_SIZES.start())])
    .chain(states[..3].iter().map(|&state| ((largest, state), weights[0], *BLOCK_SIZES.end())));

    for ((rule, state), (dtype, weights), block_size) in gpu.share(variants) {
        let (shape, moments) = ([3072, 768], rule.moments());
        if !state.suits(moments) {
            continue;
        }
        let layout = Layout { len: 3072 * 768, dtype, moments, state, block_size, weights };
        let part = |part: Part| {
            let len = layout.len_of(part);
            (len > 0).then(|| gpu.tensor([len], part.dtype()))
        };
        let (remainder, moments) = super::arguments::<CubeBackend, _>(Part::ALL.map(part));
        let update =
            Update { layout, formula: rule.formula(), factors: Factors::default(), phase: 0 };
        let [weight, grad] = [(); 2].map(|()| gpu.tensor(shape, dtype));
        CubeBackend::update_parameter(weight, remainder, moments, grad, update);
    }
});
