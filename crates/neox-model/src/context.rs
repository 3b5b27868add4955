//! What the layers share in one pass.

use burn::tensor::Tensor;
use burn_lowbit::nn::{Dropout, RandomKey, Sequences, dropout};

use crate::positions::Places;

/// What a layer needs to know of the pass that it is part of.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub places: &'a Places,
    /// `None` turns dropout off.
    pub noise: Option<RandomKey>,
    /// Is shown the output of each layer of a block, with that layer's name.
    pub probe: Option<Probe<'a>>,
}

type Probe<'a> = &'a dyn Fn(&str, &Tensor<2>);

/// The places that dropout acts on. Each has a random stream of its own.
#[derive(Clone, Copy)]
pub(crate) enum Site {
    Embeddings,
    AttentionWeights,
    AttentionOutput,
    MlpOutput,
}

impl<'a> Context<'a> {
    pub fn new(places: &'a Places, noise: Option<RandomKey>) -> Self {
        Self { places, noise, probe: None }
    }

    pub fn sequences(&self, has_window: bool) -> &'a Sequences {
        self.places.windowed.as_ref().filter(|_| has_window).unwrap_or(&self.places.usual)
    }

    pub fn shown(&self, layer: &str, output: Tensor<2>) -> Tensor<2> {
        self.probe.iter().for_each(|probe| probe(layer, &output));
        output
    }

    pub fn key(&self, block: usize, site: Site) -> Option<RandomKey> {
        self.noise.map(|key| key.child(block as u64).child(site as u64))
    }

    pub fn dropout(&self, x: Tensor<2>, share: f64, block: usize, site: Site) -> Tensor<2> {
        dropout(x, self.key(block, site).map_or(Dropout::NONE, |key| Dropout::new(share, key)))
    }
}
