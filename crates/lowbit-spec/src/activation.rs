use serde::{Deserialize, Serialize};

/// An MLP's nonlinearity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    /// x · Φ(x), with the normal distribution function Φ from the error function.
    Gelu,
    /// The same with Φ(x) as (1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2.
    GeluTanh,
    /// max(x, 0).
    Relu,
    /// x / (1 + |x|).
    Softsign,
    /// x · sigmoid(x), also called swish.
    Silu,
    /// x · tanh(ln(1 + eˣ)).
    Mish,
    /// 1 / (1 + e⁻ˣ).
    Sigmoid,
    /// x.
    Identity,
}
