use super::rule::{Rule, RuleLaunch, update};
use super::{AdamKernels, Moments, Weights};
use crate::DynamicMap;
use crate::blockwise::BLOCK_SIZE;
use crate::blockwise::cube::{decode, encode, position, table};
use crate::cube::*;

const SIGNED_ZERO: u32 = DynamicMap::Signed.zero();
const UNSIGNED_ZERO: u32 = DynamicMap::Unsigned.zero();

/// Updates weight `i` and returns its new moments.
#[cube]
fn update_element<W: Float, G: Float>(
    rule: &Rule,
    weight: &mut LinearViewMut<'_, W>,
    master: &mut LinearViewMut<'_, f32>,
    grad: &LinearView<'_, G>,
    i: usize,
    moments: (f32, f32),
    #[comptime] mastered: bool,
) -> (f32, f32) {
    let old = if mastered { master.read(i) } else { f32::cast_from(weight.read(i)) };
    let (new, first, second) =
        update(rule, old, f32::cast_from(grad.read(i)), moments.0, moments.1);
    if mastered {
        master.write(i, new);
    }
    weight.write(i, W::cast_from(new));
    (first, second)
}

#[cube(launch, address_type = "dynamic")]
fn adam_float_kernel<W: Float, G: Float>(
    mut weight: LinearViewMut<'_, W>,
    mut master: LinearViewMut<'_, f32>,
    grad: LinearView<'_, G>,
    mut first: LinearViewMut<'_, f32>,
    mut second: LinearViewMut<'_, f32>,
    rule: Rule,
    #[comptime] mastered: bool,
    #[define(W, G)] _types: [ElemType; 2],
) {
    let i = ABSOLUTE_POS;
    if first.is_in_bounds(i) {
        let old = (first.read(i), second.read(i));
        let new = update_element::<W, G>(&rule, &mut weight, &mut master, &grad, i, old, mastered);
        first.write(i, new.0);
        second.write(i, new.1);
    }
}

/// The new moments wait in registers until the team has found their block's maximum.
#[cube(launch, address_type = "dynamic")]
fn adam_blockwise_kernel<W: Float, G: Float>(
    mut weight: LinearViewMut<'_, W>,
    mut master: LinearViewMut<'_, f32>,
    grad: LinearView<'_, G>,
    mut first_codes: LinearViewMut<'_, u8>,
    mut first_scales: LinearViewMut<'_, f32>,
    mut second_codes: LinearViewMut<'_, u8>,
    mut second_scales: LinearViewMut<'_, f32>,
    signed: LinearView<'_, u32>,
    unsigned: LinearView<'_, u32>,
    rule: Rule,
    #[comptime] mastered: bool,
    #[comptime] team: usize,
    #[define(W, G)] _types: [ElemType; 2],
) {
    let block = ABSOLUTE_POS / team;
    if !first_scales.is_in_bounds(block) {
        terminate!();
    }
    let (first_scale, second_scale) = (first_scales.read(block), second_scales.read(block));
    let mut first = Array::<f32>::new(BLOCK_SIZE / team);
    let mut second = Array::<f32>::new(BLOCK_SIZE / team);
    #[unroll(team > 1)]
    for slot in 0..BLOCK_SIZE / team {
        let i = position(slot, team);
        first[slot] = 0.0;
        second[slot] = 0.0;
        if first_codes.is_in_bounds(i) {
            let old = (
                decode(&signed, first_codes.read(i), first_scale),
                decode(&unsigned, second_codes.read(i), second_scale),
            );
            let new =
                update_element::<W, G>(&rule, &mut weight, &mut master, &grad, i, old, mastered);
            first[slot] = new.0;
            second[slot] = new.1;
        }
    }
    encode(&signed, &first, &mut first_codes, &mut first_scales, SIGNED_ZERO, team);
    encode(&unsigned, &second, &mut second_codes, &mut second_scales, UNSIGNED_ZERO, team);
}

impl AdamKernels for CubeBackend {
    fn adam_update(
        weights: Weights<Self>,
        moments: Moments<Self>,
        grad: CubeTensor,
        rule: Rule,
    ) -> (Weights<Self>, Moments<Self>) {
        let (weights, moments) = (weights.map(exclusive), moments.map(exclusive));
        let (weight, master, mastered) = match &weights {
            // The kernel is compiled without the code that touches this stand-in.
            Weights::Alone { weight } => {
                (weight, &empty(weight, [1], burn::tensor::DType::F32), false)
            }
            Weights::Mastered { weight, master } => (weight, master, true),
        };
        let types = [element(weight), element(&grad)];
        let rule = RuleLaunch::new(
            rule.gradient_factor,
            rule.first_keep,
            rule.first_gain,
            rule.second_keep,
            rule.second_gain,
            rule.epsilon,
            rule.step_size,
            rule.weight_keep,
        );
        match &moments {
            Moments::Float { first, second } => {
                let grid = Grid::units(len(weight), &[weight, &grad]);
                adam_float_kernel::launch(
                    &grid.client,
                    grid.count,
                    grid.dim,
                    grid.address,
                    view(weight),
                    view(master),
                    view(&grad),
                    view(first),
                    view(second),
                    rule,
                    mastered,
                    types,
                );
            }
            Moments::Blockwise { first_codes, first_scales, second_codes, second_scales } => {
                let grid = Grid::teams(len(first_scales), &[weight, &grad]);
                adam_blockwise_kernel::launch(
                    &grid.client,
                    grid.count,
                    grid.dim,
                    grid.address,
                    view(weight),
                    view(master),
                    view(&grad),
                    view(first_codes),
                    view(first_scales),
                    view(second_codes),
                    view(second_scales),
                    view(&table(DynamicMap::Signed, &grad.device)),
                    view(&table(DynamicMap::Unsigned, &grad.device)),
                    rule,
                    mastered,
                    grid.team,
                    types,
                );
            }
        }
        (weights, moments)
    }
}
