//! Applies a layer to each head's query, and another to each head's key.
//!
//! Sliced under autodiff, each of the three parts would get a gradient as large as the whole, padded
//! with zeros, and Burn would add those. So the graph is told of one chain instead, from the rows
//! through the queries and then the keys to the result, and the other parts' gradients wait beside it.

use std::sync::mpsc::channel;

use burn::tensor::Tensor;

use super::Heads;
use crate::autodiff::{raw, with_backward};

/// Maps the queries and the keys in `[tokens, width]`, whose rows `heads` lays out. Each function
/// gets a matrix with a row for each head of each token, and must keep its shape and its type.
pub fn map_queries_and_keys(
    qkv: Tensor<2>,
    heads: Heads,
    map_queries: impl FnOnce(Tensor<2>) -> Tensor<2>,
    map_keys: impl FnOnce(Tensor<2>) -> Tensor<2>,
) -> Tensor<2> {
    let split = move |rows: Tensor<2>| heads.split(rows.unsqueeze());
    let join = move |parts| heads.join(parts).squeeze_dim::<2>(0);
    let [queries, keys, values] = split(qkv.clone().inner());
    let (of_queries, of_keys) = (queries.dims(), keys.dims());
    let rows = |part: Tensor<4>| part.flatten::<2>(0, 2);
    let ((to_middle, from_end), (to_start, from_middle)) = (channel(), channel());
    const IN_ORDER: &str = "the later link has gone backward";

    let queries = with_backward(rows(queries), [qkv.into_dispatch()], move |grad_queries| {
        let [grad_keys, grad_values] = from_middle.try_recv().expect(IN_ORDER);
        [raw(join([grad_queries.reshape(of_queries), grad_keys, grad_values]))]
    });
    let queries = map_queries(queries);
    let keys = with_backward(rows(keys), [queries.clone().into_dispatch()], move |grad_keys| {
        let [grad_queries, grad_values] = from_end.try_recv().expect(IN_ORDER);
        // An earlier link that needs no gradient has hung up.
        to_start.send([grad_keys.reshape(of_keys), grad_values]).ok();
        [raw(rows(grad_queries))]
    });
    let keys = map_keys(keys);
    let parts =
        [queries.inner().reshape(of_queries), keys.clone().inner().reshape(of_keys), values];
    with_backward(join(parts), [keys.into_dispatch()], move |grad| {
        let [grad_queries, grad_keys, grad_values] = split(grad);
        to_middle.send([grad_queries, grad_values]).ok();
        [raw(rows(grad_keys))]
    })
}
