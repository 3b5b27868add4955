//! Passes activations down a pipeline, and their gradients back up.

use std::collections::VecDeque;

use burn::module::Module;
use burn::tensor::{Device, Tensor};

use crate::parallel::Pipeline;

#[derive(Clone, Copy)]
pub(super) enum Side {
    Previous,
    Next,
}

/// Two neighbours that each waited to send would wait for ever. So they only ever swap, and whatever comes
/// in return is kept until a task asks for it.
pub(super) struct Neighbours<'a, const D: usize> {
    pipeline: &'a Pipeline,
    device: Option<Device>,
    /// By side, in the order of their micro batches.
    arrived: [VecDeque<Tensor<D>>; 2],
}

impl<'a, const D: usize> Neighbours<'a, D> {
    pub fn new(pipeline: &'a Pipeline, stages: &[impl Module]) -> Self {
        let device = stages.iter().flat_map(Module::devices).next();
        Self { pipeline, device, arrived: Default::default() }
    }

    pub fn send(&mut self, side: Side, tensor: Tensor<D>) {
        self.swap(side, Some(tensor));
    }

    pub fn receive(&mut self, side: Side) -> Tensor<D> {
        loop {
            match self.arrived[side as usize].pop_front() {
                Some(tensor) => return tensor,
                None => self.swap(side, None),
            }
        }
    }

    fn swap(&mut self, side: Side, sent: Option<Tensor<D>>) {
        let device = self.device.as_ref().expect("a model has parameters");
        let pair = self.pipeline.neighbours()[side as usize];
        self.arrived[side as usize].extend(pair.swap(sent, device));
    }
}
