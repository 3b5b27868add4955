//! The distributions of the initial weights.

use crate::reader::{Bounds, Reader};
use crate::{Error, Init};

/// `init_method`, then `output_layer_init_method`.
pub(super) fn read(keys: &mut Reader, layers: usize, hidden: usize) -> Result<[Init; 2], Error> {
    Ok([
        init(keys, "init_method", Method::Normal, layers, hidden)?,
        init(keys, "output_layer_init_method", Method::ScaledNormal, layers, hidden)?,
    ])
}

#[derive(Clone, Copy)]
enum Method {
    Normal,
    ScaledNormal,
    SingleResidualScaledNormal,
    Small,
    Wang,
    XavierUniform,
    XavierNormal,
    Orthogonal,
    ScaledOrthogonal,
}

const METHODS: &[(&str, Method)] = &[
    ("normal", Method::Normal),
    ("scaled_normal", Method::ScaledNormal),
    ("single_residual_scaled_normal", Method::SingleResidualScaledNormal),
    ("small_init", Method::Small),
    ("wang_init", Method::Wang),
    ("xavier_uniform", Method::XavierUniform),
    ("xavier_normal", Method::XavierNormal),
    ("orthogonal", Method::Orthogonal),
    ("scaled_orthogonal", Method::ScaledOrthogonal),
];

fn init(
    keys: &mut Reader,
    key: &str,
    default: Method,
    layers: usize,
    hidden: usize,
) -> Result<Init, Error> {
    let (layers, hidden) = (layers as f64, hidden as f64);
    let method = keys.choice(key, METHODS)?.unwrap_or(default);
    let mut std_over = |divisor: f64| {
        let std = keys.number("init_method_std", Bounds::Positive)?.unwrap_or(0.02);
        Ok::<_, Error>(Init::Normal { std: std / divisor })
    };
    Ok(match method {
        Method::Normal => std_over(1.0)?,
        Method::ScaledNormal => std_over((2.0 * layers).sqrt())?,
        Method::SingleResidualScaledNormal => std_over(layers.sqrt())?,
        Method::Small => Init::Normal { std: (2.0 / (5.0 * hidden)).sqrt() },
        Method::Wang => Init::Normal { std: 2.0 / layers / hidden.sqrt() },
        Method::XavierUniform => Init::XavierUniform,
        Method::XavierNormal => Init::XavierNormal,
        Method::Orthogonal => Init::Orthogonal { gain: 1.0 },
        Method::ScaledOrthogonal => Init::Orthogonal { gain: (2.0 / layers).sqrt() },
    })
}
