//! The training pass of a model that is a chain of stages.
//!
//! Burn's backward pass holds its graph's lock, so nothing can be recomputed, sent or updated from
//! inside it. An [`Executor`] therefore gives each [`Stage`] a graph of its own, and takes them backward
//! one at a time. Three choices make the rest:
//!
//! - a [`Schedule`] orders the forward, recompute and backward [`Task`]s of all micro batches;
//! - a [`Sink`] takes each stage's gradients as soon as they are there;
//! - a [`Parallel`](crate::Parallel) says where the stages reside: here, in shards, on the host, in a
//!   file or on other ranks.
//!
//! ```
//! use burn::module::Module;
//! use burn::tensor::{Device, Tensor};
//! use burn_lowbit::nn::{Linear, LinearConfig};
//! use burn_lowbit::pass::{Executor, Schedule, Stage};
//! use burn_lowbit::{AdamWConfig, LowbitConfig};
//!
//! #[derive(Module, Debug)]
//! struct Layer {
//!     linear: Linear,
//!     is_last: bool,
//! }
//!
//! impl Stage<2> for Layer {
//!     type Batch = Tensor<2>;
//!
//!     fn forward(&self, input: Option<Tensor<2>>, batch: &Tensor<2>) -> Tensor<2> {
//!         let x = self.linear.forward(input.unwrap_or(batch.clone())).tanh();
//!         if self.is_last { x.square().mean().unsqueeze() } else { x }
//!     }
//! }
//!
//! let device = Device::flex().autodiff();
//! let layer = |n| Layer { linear: LinearConfig::new(64, 64).init(&device), is_last: n == 4 };
//! let model: Vec<_> = (1..=4).map(layer).collect();
//! let (model, mut optimizer) = LowbitConfig::new(AdamWConfig::new()).init(model)?;
//!
//! let schedule = Schedule { stages: 4, micro_batches: 2, recompute: Some(1), spared: 0 };
//! let mut gradients = optimizer.begin_step(2);
//! let batch = |_| Tensor::ones([8, 64], &device);
//! let model = Executor::default().run(model, schedule.tasks(), batch, &mut gradients);
//! let (model, report) = optimizer.step(1e-3, model, gradients)?;
//!
//! // The next step updates each layer as soon as it has gone backward, and so keeps no gradients.
//! let gradients = optimizer.begin_step(2);
//! let mut step = optimizer.step_in_backward(1e-3, &model, gradients);
//! let model = Executor::default().run(model, schedule.tasks_by_stage(), batch, &mut step);
//! let (model, report) = step.finish(model)?;
//! # Ok::<(), burn_lowbit::Error>(())
//! ```

mod executor;
mod neighbours;
mod residency;
mod schedule;

pub use executor::{Executor, Sink, Stage};
pub use schedule::{Action, Keep, Schedule, Task};
