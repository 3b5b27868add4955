//! The run folder: `global_step<N>/` checkpoints, and `latest`, which names the newest.
//!
//! docs/files.md states the format.

mod description;
mod disk;
mod find;
mod ledger;
mod load;
mod manifest;
mod migration;
pub(crate) mod names;
mod prune;
mod publish;
mod reference;
mod save;
mod shared;
mod survey;
pub(crate) mod tensors;
mod write;

pub use description::{Description, Migrated};
pub use disk::Room;
pub(crate) use load::WeightFiles;
pub use load::{Checkpoint, Needs};
pub use manifest::{Lowest, Position, Retention, Spike, check_manifest};
pub use names::count_checkpoints;
pub use reference::Reference;
pub use save::Saver;
pub use survey::{Best, best_checkpoint};
pub use tensors::file_type;
