//! `neox8 plan`.

use crate::args::ConfigArgs;
use crate::output::Failure;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  neox8 plan configs/laptop.yml")]
pub struct Args {
    #[command(flatten)]
    config: ConfigArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    args.config.load()?;
    Ok(())
}
