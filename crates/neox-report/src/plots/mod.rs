//! The page's figures.

mod bars;
mod costs;
mod curves;
mod figure;
mod precision;
mod style;
mod training;

use crate::Report;
use figure::Figure;

pub(crate) struct Section {
    pub title: &'static str,
    pub figures: Vec<Figure>,
}

pub(crate) fn sections(Report { runs, baselines, .. }: &Report) -> Vec<Section> {
    let quality = training::quality(runs);
    let (beside_loss, quality) = match baselines {
        Some(baselines) => (training::gap(runs, baselines), Some(quality)),
        None => (quality, None),
    };
    let overview = vec![training::loss(runs), beside_loss, costs::memory(runs), costs::time(runs)];
    let training = [training::loss_scale, training::gradient_norm, training::learning_rate];
    let costs = [costs::memory_over_time, costs::memory_by_phase, costs::speed];
    vec![
        Section { title: "Overview", figures: overview },
        Section {
            title: "Training",
            figures: training.iter().map(|draw| draw(runs)).chain(quality).collect(),
        },
        Section { title: "Precision", figures: precision::figures(runs) },
        Section { title: "Memory and speed", figures: costs.map(|draw| draw(runs)).into() },
    ]
}
