//! What each rank holds, against the plan and against one process.

use serde_json::Value;

use super::TRAIN;
use super::layouts::{IN_FILES, Layout, ZERO_3, flags, set};
use crate::Project;

/// The allocator also counts 0.1 MB of graph nodes, so a rank's tensors must far outweigh those.
const SHAPE: &str = "num_layers=12 hidden_size=128 intermediate_size=null train_iters=2 eval_iters=0 \
    quantization.monitor.interval=0 train_micro_batch_size_per_gpu=16";

impl Project {
    /// Trains in `layout`, holds the fullest rank against its plan, and returns that one's weights,
    /// gradients and state.
    fn held_as(&self, layout: Layout) -> f64 {
        let ((ranks, flags), folder) = (flags(layout), tempfile::tempdir().unwrap());
        let train = format!("{TRAIN} {} --set log_dir={}", set(SHAPE), folder.path().display());
        self.run_as(layout, &train);
        let plan = train.replacen("train", &format!("plan --json --ranks {ranks}"), 1);
        let plan: Value =
            serde_json::from_str(&self.run(&format!("{plan} {flags}")).stdout).unwrap();
        let file = std::fs::read(folder.path().join("run.json")).unwrap();
        let file: Value = serde_json::from_slice(&file).unwrap();
        let both = |names: &[&str]| {
            let sum = |of: &Value| names.iter().map(|&it| of[it].as_f64().unwrap()).sum::<f64>();
            [&plan["planned"], &file["measured"]].map(sum)
        };
        for name in ["weights", "master", "optimizer"] {
            // The plan leaves out the one element that stands for a weight which is elsewhere.
            let [planned, measured] = both(&[name]);
            assert!(
                (measured - planned).abs() <= 256.0,
                "{name}, {layout:?}: {planned}, {measured}"
            );
        }
        // How much is under way at once depends on the other ranks, so the plan is for the most.
        let [planned, measured] = both(&["gradients", "activations"]);
        assert!((0.85..1.05).contains(&(measured / planned)), "{layout:?}: {planned}, {measured}");
        let [planned, measured] =
            both(&["weights", "master", "optimizer", "gradients", "activations"]);
        println!("{layout:?}: {:.3} of the plan", measured / planned);
        assert!((0.9..1.1).contains(&(measured / planned)), "{layout:?}: {planned}, {measured}");
        both(&["weights", "master", "optimizer", "gradients"])[1]
    }
}

#[test]
fn the_plan_is_what_each_rank_holds() {
    let project = Project::new();
    for layout in [
        ([1, 1, 2], "zero_optimization.stage=1"),
        ([1, 1, 2], "zero_optimization.stage=2"),
        ([1, 2, 1], ""),
        ([1, 1, 1], IN_FILES),
        ([2, 1, 2], "zero_optimization.stage=1 checkpoint_activations=false"),
    ] {
        project.held_as(layout);
    }
}

#[test]
fn each_of_four_ranks_holds_little_more_than_a_quarter() {
    let project = Project::new();
    let whole = project.held_as(([1, 1, 1], ""));
    for (layout, most) in [(([1, 1, 4], ZERO_3), 0.3), (([4, 1, 1], ""), 0.35)] {
        let share = project.held_as(layout) / whole;
        println!("{layout:?}: {share:.3} of one process");
        assert!(share <= most, "{layout:?}: {share}");
    }
}
