//! Initial weights. They are drawn on the host from a counter-based generator, so a seed gives
//! the same model on every device and at every thread count.

use burn::tensor::{DType, Element, TensorData, bf16, f16};
use burn_lowbit::nn::RandomKey;
use neox_config::{Fill, Init, Parameter};
use rayon::prelude::*;

/// Draws parameters in turn, each from a random stream of its own.
pub struct Initializer {
    key: RandomKey,
    drawn: u64,
}

impl Initializer {
    /// One that has drawn nothing.
    pub fn new(key: RandomKey) -> Self {
        Self { key, drawn: 0 }
    }

    /// The first values of `parameter`, drawn in FP32 and rounded to `dtype` one by one.
    pub fn draw(&mut self, parameter: &Parameter, dtype: DType) -> TensorData {
        self.drawn += u64::from(!matches!(parameter.fill, Fill::Constant(_)));
        let key = self.key.child(self.drawn);
        match dtype {
            DType::F16 => fill::<f16>(parameter, key),
            DType::BF16 => fill::<bf16>(parameter, key),
            _ => fill::<f32>(parameter, key),
        }
    }
}

fn fill<E: Element>(parameter @ Parameter { shape, .. }: &Parameter, key: RandomKey) -> TensorData {
    let len = parameter.elements();
    let values: Vec<E> = match parameter.fill {
        Fill::Random(init) => draw(init, shape[0], shape[1], key),
        Fill::FanIn => uniform(len, (shape[1] as f64).sqrt().recip(), key),
        Fill::Constant(value) => vec![E::from_elem(value); len],
    };
    TensorData::new(values, shape.clone())
}

fn draw<E: Element>(init: Init, rows: usize, columns: usize, key: RandomKey) -> Vec<E> {
    let (len, fans) = (rows * columns, (rows + columns) as f64);
    match init {
        Init::Normal { std } => normal(len, std, key),
        Init::XavierNormal => normal(len, (2.0 / fans).sqrt(), key),
        Init::XavierUniform => uniform(len, (6.0 / fans).sqrt(), key),
        Init::Orthogonal { gain } => {
            let mut vectors = normal::<f32>(len, 1.0, key);
            orthonormalize(&mut vectors, rows.max(columns));
            let source =
                |i: usize| if rows <= columns { i } else { i % columns * rows + i / columns };
            (0..len).map(|i| E::from_elem(vectors[source(i)] * gain as f32)).collect()
        }
    }
}

/// Strictly between 0 and 1, so that its logarithm is finite.
fn unit_interval(bits: u32) -> f32 {
    ((bits >> 9) as f32 + 0.5) / (1 << 23) as f32
}

fn uniform<E: Element>(len: usize, bound: f64, key: RandomKey) -> Vec<E> {
    let value = |i| bound as f32 * (2.0 * unit_interval(key.bits(i as u64) as u32) - 1.0);
    (0..len).into_par_iter().map(value).map(E::from_elem).collect()
}

/// The Box-Muller transform.
fn normal<E: Element>(len: usize, std: f64, key: RandomKey) -> Vec<E> {
    let mut values = vec![E::from_elem(0.0f32); len];
    values.par_chunks_mut(2).enumerate().for_each(|(i, pair)| {
        let bits = key.bits(i as u64);
        let radius = std as f32 * (-2.0 * unit_interval(bits as u32).ln()).sqrt();
        let (sin, cos) = (std::f32::consts::TAU * unit_interval((bits >> 32) as u32)).sin_cos();
        for (value, direction) in pair.iter_mut().zip([cos, sin]) {
            *value = E::from_elem(radius * direction);
        }
    });
    values
}

/// Modified Gram-Schmidt on vectors of `length` that lie back to back.
fn orthonormalize(mut vectors: &mut [f32], length: usize) {
    let dot =
        |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a * b)).sum::<f64>() as f32;
    while let Some((done, rest)) = vectors.split_at_mut_checked(length) {
        let norm = dot(done, done).sqrt();
        done.iter_mut().for_each(|value| *value /= norm);
        rest.par_chunks_mut(length).for_each(|vector| {
            let overlap = dot(vector, done);
            vector.iter_mut().zip(&*done).for_each(|(value, unit)| *value -= overlap * unit);
        });
        vectors = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moment(values: &[f32], power: i32) -> f64 {
        values.iter().map(|&value| f64::from(value).powi(power)).sum::<f64>() / values.len() as f64
    }

    #[test]
    fn each_distribution_has_its_spread_and_shape() {
        let xavier = (2.0f64 / 1000.0).sqrt();
        let cases = [
            (Init::Normal { std: 0.02 }, 0.02, 3.0),
            (Init::XavierNormal, xavier, 3.0),
            (Init::XavierUniform, xavier, 1.8),
        ];
        for (init, std, kurtosis) in cases {
            let values: Vec<f32> = draw(init, 601, 399, RandomKey::new(1));
            assert!(moment(&values, 1).abs() < 0.01 * std, "{init:?}");
            assert!((moment(&values, 2).sqrt() / std - 1.0).abs() < 0.01, "{init:?}");
            assert!((moment(&values, 4) / std.powi(4) - kurtosis).abs() < 0.1, "{init:?}");
        }
    }

    #[test]
    fn orthogonal_matrices_are_so_along_their_shorter_side() {
        for (rows, columns) in [(8, 24), (24, 8)] {
            let values: Vec<f32> =
                draw(Init::Orthogonal { gain: 2.0 }, rows, columns, RandomKey::new(1));
            let at = |vector: usize, i: usize| {
                values[if rows == 8 { vector * 24 + i } else { i * 8 + vector }]
            };
            for (a, b) in (0..64).map(|pair| (pair / 8, pair % 8)) {
                let dot: f32 = (0..24).map(|i| at(a, i) * at(b, i)).sum();
                assert!((dot - if a == b { 4.0 } else { 0.0 }).abs() < 1e-5);
            }
        }
    }
}
