//! What a sample needs beside its blocks, where the update goes by rows.

use lowbit_spec::WeightFormat;

use crate::excerpt::Picks;
use crate::optimizer::Layout;

#[derive(Clone, Debug)]
pub struct ByRows {
    pub whole: Layout,
    /// What each sampled gradient is multiplied by, if the second moment is factored.
    pub gains: Vec<f32>,
    /// The scale of each sampled element's carry, if the weight is INT8.
    pub carry_steps: Vec<f32>,
    pub weight_underflow: Option<f64>,
}

impl ByRows {
    /// From the excerpts that [`push_matrix`](super::Sampler::push_matrix) asked for.
    pub fn new(whole: Layout, picks: Picks, mut next: impl FnMut() -> Vec<f32>) -> Self {
        let Layout { len, columns, .. } = whole;
        let mut by_rows =
            Self { whole, gains: Vec::new(), carry_steps: Vec::new(), weight_underflow: None };
        if whole.weights == WeightFormat::Int8 {
            let (rows, scales) = (next(), next());
            let zeros = rows.chunks(columns).map(|row| row.iter().filter(|&&it| it == 0.0).count());
            let zeros: Vec<_> = zeros.filter(|&zeros| zeros < columns).collect();
            by_rows.weight_underflow = (!zeros.is_empty())
                .then(|| zeros.iter().sum::<usize>() as f64 / (zeros.len() * columns) as f64);
            by_rows.carry_steps = picks.places().map(|place| scales[place / columns]).collect();
        }
        if whole.factored {
            let gains = next();
            let gain = |place| gains[place / columns] * gains[len / columns + place % columns];
            by_rows.gains = picks.places().map(gain).collect();
        }
        by_rows
    }
}
