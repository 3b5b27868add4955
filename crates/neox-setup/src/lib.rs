//! From a config to the run that it means, given the model that it starts from and its data.
//!
//! [`Prepared`] has passed every check that can be made before a weight is read. [`DryRun`] plans a
//! run whose data and device need not be here.

mod checks;
mod data;
mod dry_run;
mod fit;
mod largest;
mod limit;
mod pipes;
mod prepared;
mod resume;
mod setup;

pub use checks::NOTHING_TO_ADAPT;
pub use data::{RunData, TrainingSample, training_sample};
pub use dry_run::DryRun;
pub use largest::{ByRecipe, Largest};
pub use limit::MemoryLimit;
pub use pipes::refuse_pipes;
pub use prepared::{Placement, Prepared};
pub use resume::outlook;
pub use setup::{Setup, takes_bf16, with_own_recipe};
