//! Several short vectors in one launch, a unit for each element. Their moments are FP32, so no
//! unit needs another.

use lowbit_spec::WeightFormat;
use lowbit_spec::rules::cube::apply;
use lowbit_spec::rules::{Factors, descend};

use super::gate::through;
use super::moments::Share;
use super::variant::{Variant, threshold_at};
use super::{launch_factors, precise, rounded};
use crate::cube::*;
use crate::optimizer::Member;
use crate::optimizer::layout::Part;

/// The most vectors in a launch. Every unit runs through a test for each.
const GROUP: usize = 16;

/// Each list has an entry for each vector, or none if the format lacks that part.
#[derive(CubeLaunch, CubeType)]
struct Vectors<W: Float, G: Float> {
    weights: Sequence<Box<[W]>>,
    grads: Sequence<Box<[G]>>,
    masters: Sequence<Box<[f32]>>,
    corrections: Sequence<Box<[u8]>>,
    moments: Sequence<Box<[f32]>>,
    lengths: Sequence<usize>,
    /// Elements per moment.
    pitches: Sequence<usize>,
    phases: Sequence<u32>,
}

#[cube(launch)]
fn vectors_kernel<W: Float, G: Float>(
    vectors: &mut Vectors<W, G>,
    gate: ComptimeOption<Box<[f32]>>,
    longest: usize,
    k: Factors,
    #[comptime] count: usize,
    #[comptime] variant: Variant,
    #[define(W, G)] _types: [ElemType; 2],
) {
    let (member, i) = (ABSOLUTE_POS / longest, ABSOLUTE_POS % longest);
    let (has_master, moments) = (comptime![variant.has_master()], comptime![variant.moments]);
    let corrected = comptime![variant.weights == WeightFormat::Corrected];
    let (mut length, mut pitch, mut phase) = (0usize.runtime(), 0usize.runtime(), 0u32.runtime());
    #[unroll]
    for index in 0..count {
        length = select(index == member, *vectors.lengths.index(index), length);
        pitch = select(index == member, *vectors.pitches.index(index), pitch);
        phase = select(index == member, *vectors.phases.index(index), phase);
    }
    let (factor, is_shut) = through(&gate, k.gradient);
    if i >= length || is_shut {
        terminate!();
    }
    let second_at = i + pitch * comptime![moments.signed()];

    let mut weight = 0.0f32;
    let mut grad = 0.0f32;
    let mut master = 0.0f32;
    let mut correction = 0u32;
    let mut first = 0.0f32;
    let mut slow = 0.0f32;
    let mut second = 0.0f32;
    #[unroll]
    for index in 0..count {
        if index == member {
            weight = f32::cast_from(vectors.weights.index(index)[i]);
            grad = f32::cast_from(vectors.grads.index(index)[i]);
            if has_master {
                master = vectors.masters.index(index)[i];
            } else if corrected {
                correction = u32::cast_from(vectors.corrections.index(index)[i]);
            }
            if comptime![moments.first] {
                first = vectors.moments.index(index)[i];
            }
            if comptime![moments.slow] {
                slow = vectors.moments.index(index)[i + pitch];
            }
            if comptime![moments.second] {
                second = vectors.moments.index(index)[second_at];
            }
        }
    }

    let value = precise(weight, master, correction, variant);
    let gradient = fma(k.l2, value, grad * factor);
    let new = apply(&k, gradient, (first, slow, second), comptime![variant.formula]);
    let mut share = Share::new(variant);
    let value = descend(&k, value, share.keep(0usize, &k, new, variant));
    let (stored, byte) = rounded(value, threshold_at(phase, i, 0usize), variant);

    #[unroll]
    for index in 0..count {
        if index == member {
            vectors.weights.index_mut(index)[i] = W::cast_from(stored);
            if has_master {
                vectors.masters.index_mut(index)[i] = value;
            } else if corrected {
                vectors.corrections.index_mut(index)[i] = u8::cast_from(byte);
            }
            if comptime![moments.first] {
                vectors.moments.index_mut(index)[i] = new.1;
            }
            if comptime![moments.slow] {
                vectors.moments.index_mut(index)[i + pitch] = new.2;
            }
            if comptime![moments.second] {
                vectors.moments.index_mut(index)[second_at] = new.3;
            }
        }
    }
}

/// Updates vectors that differ only in their lengths and phases.
pub fn update_vectors(
    members: Vec<Member<CubeTensor>>,
    gate: Option<&CubeTensor>,
) -> Vec<Member<CubeTensor>> {
    let writable = |Member { weight, grad, parts, update }| Member {
        weight: dense(exclusive(weight)),
        grad: dense(grad),
        parts: parts.map(|part: Option<_>| part.map(exclusive)),
        update,
    };
    let members: Vec<_> = members.into_iter().map(writable).collect();
    // The gate takes a binding, and CubeCL one or two for the scalars.
    let bindings = members[0].weight.client.properties().hardware.max_bindings as usize;
    let fitting = bindings.saturating_sub(3) / (members[0].written().count() + 1);
    members.chunks(fitting.clamp(1, GROUP)).for_each(|group| launch(group, gate));
    members
}

fn launch(group: &[Member<CubeTensor>], gate: Option<&CubeTensor>) {
    fn list<T: LaunchArg>(values: impl Iterator<Item = T::RuntimeArg>) -> SequenceArg<T> {
        let mut list = SequenceArg::new();
        values.for_each(|value| list.push(value));
        list
    }

    let Member { weight, grad, update, .. } = &group[0];
    let layouts = || group.iter().map(|member| member.update.layout);
    let part = |part: Part| {
        group.iter().filter_map(move |member| member.parts[part as usize].as_ref()).map(buffer)
    };
    let longest = layouts().map(|layout| layout.padded_len()).fold(0, usize::max);
    let grid = Grid::units(group.len() * longest, &[weight]);
    vectors_kernel::launch(
        &grid.client,
        grid.count,
        grid.dim,
        VectorsLaunch::new(
            list(group.iter().map(|member| buffer(&member.weight))),
            list(group.iter().map(|member| buffer(&member.grad))),
            list(part(Part::Master)),
            list(part(Part::Corrections)),
            list(part(Part::Moments)),
            list(layouts().map(|layout| layout.len)),
            list(layouts().map(|layout| layout.padded_len())),
            list(group.iter().map(|member| member.update.phase)),
        ),
        gate.map(buffer).into(),
        longest,
        launch_factors(update.factors),
        group.len(),
        Variant::new(update, 1, 1, 1),
        [element(weight), element(grad)],
    );
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    use lowbit_spec::StateFormat;
    use lowbit_spec::rules::{AdamWConfig, RuleConfig};

    use crate::optimizer::{Layout, Update};

    let rule = RuleConfig::from(AdamWConfig::new());
    let formats = [
        (DType::F16, WeightFormat::Corrected),
        (DType::F16, WeightFormat::Master),
        (DType::BF16, WeightFormat::Stochastic),
    ];
    for (dtype, weights) in gpu.share(formats) {
        let (len, moments, state) = (768, rule.moments(), StateFormat::Float32);
        let layout = Layout {
            len,
            dtype,
            moments,
            state,
            block_size: 256,
            weights,
            factored: false,
            columns: 0,
        };
        let update =
            Update { layout, formula: rule.formula(), factors: Factors::default(), phase: 0 };
        let member = |_| {
            let [weight, grad] = [(); 2].map(|()| gpu.tensor([len], dtype));
            let parts = layout.map_parts(|part, len| gpu.tensor([len], part.dtype()));
            Member { weight, grad, parts, update }
        };
        update_vectors((0..GROUP).map(member).collect(), Some(&gpu.tensor([1], DType::F32)));
    }
});
