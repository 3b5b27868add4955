//! The key that a refusal for memory names.

use neox_config::Run;

/// The key behind the largest of three shares, given in bytes, and the sample order's.
///
/// A share is a product of sizes. The one to blame is that which is largest beside its usual value,
/// taken from a model of a few hundred million parameters.
pub(super) fn heaviest_key(
    run: &Run,
    parameters: f64,
    activations: f64,
    positions: f64,
) -> &'static str {
    let Run { model, batch, .. } = run;
    let beside = |size: usize, usual: usize| size as f64 / usual as f64;
    let mlp = ("intermediate_size", beside(model.intermediate, 4 * model.hidden.max(1024)));
    let of_parameters = largest([
        ("make_vocab_size_divisible_by", beside(model.vocab_multiple, 1 << 20)),
        mlp,
        ("num_layers", beside(model.layers, 32)),
        ("hidden_size", beside(model.hidden, 1024)),
    ]);
    // Here only a freak of a shape is to blame, since a smaller batch is the remedy for any other.
    let of_activations = largest([
        (mlp.0, mlp.1 / 4.0),
        ("num_layers", beside(model.layers, 128)),
        ("seq_length", beside(batch.seq_length, 2048)),
        ("train_micro_batch_size_per_gpu", beside(batch.micro, 4)),
    ]);
    largest([
        (of_parameters, parameters),
        (of_activations, activations),
        ("max_position_embeddings", positions),
        ("train_iters", run.data.order_bytes as f64),
    ])
}

/// The last, where several are equal.
fn largest<const N: usize>(sizes: [(&'static str, f64); N]) -> &'static str {
    sizes.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).expect("there are some").0
}
