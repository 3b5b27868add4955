//! Cuts a model's stages into a run for each rank of a pipeline.

use std::ops::Range;

use crate::{Partition, Run};

impl Run {
    /// The [stages](crate::Model::stages) of each rank of the pipeline, for a token table of `vocab` rows.
    /// Only the last may have no block.
    pub fn pipeline_stages(&self, vocab: usize) -> Vec<Range<usize>> {
        let ([embeddings, block, head], ranks) = (self.stage_costs(vocab), self.parallel.pipeline);
        let (mut blocks, mut end, mut all) = (self.model.layers, self.model.stages(), Vec::new());
        // From the last, since a head may be more than a share by itself.
        for earlier in (1..ranks).rev() {
            let head = if all.is_empty() { head } else { 0.0 };
            let share = (embeddings + blocks as f64 * block + head) / (earlier + 1) as f64;
            let taken = ((share - head) / block).round() as usize;
            blocks -= taken.clamp(usize::from(!all.is_empty()), blocks - earlier);
            all.push(blocks + 1..std::mem::replace(&mut end, blocks + 1));
        }
        all.into_iter().chain(std::iter::once(0..end)).rev().collect()
    }

    /// A step's time over that of its work, since a pipeline's ranks wait while it fills and drains.
    pub fn pipeline_stretch(&self) -> f64 {
        1.0 + (self.parallel.pipeline - 1) as f64 / self.own_micro_batches() as f64
    }

    /// Those of the embeddings, of a block and of the head.
    fn stage_costs(&self, vocab: usize) -> [f64; 3] {
        let model = &self.model;
        let elements = |stage| -> f64 {
            model.stage_parameters(stage, vocab).iter().map(|it| it.elements() as f64).sum()
        };
        let head = vocab as f64 * model.hidden as f64;
        match self.parallel.partition {
            Partition::Layers([first, last]) => [first, true, last].map(f64::from),
            Partition::Parameters => [elements(0), elements(1), head],
            Partition::Work => {
                // A token's two products with half the keys are those of so many weights.
                let attention = self.batch.seq_length as f64 * model.attention_width() as f64;
                [0.0, self.passes() * (elements(1) + attention), 3.0 * head]
            }
        }
    }
}
