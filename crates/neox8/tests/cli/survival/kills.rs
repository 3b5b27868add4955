//! `NEOX8_KILLS` says how many kills there are; docs/testing.md has the command for a hundred.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rand_mt::Mt;

use super::signals::with_hangup;
use crate::{Project, assert_names};

const STEPS: u32 = 24;
/// Beside tiny.yml's dropout and accumulation: a blend, a moving loss scale, and much saving,
/// by the schedule, by the clock and for the best validation loss.
const HARD: &str = "--set data_path=null --set split=null --set train_iters=24 \
    --set train_data_paths=[corpus.jsonl,other.txt] --set train_data_weights=[2,1] \
    --set valid_data_paths=[other.txt,corpus.jsonl] --set test_data_paths=[other.txt] \
    --set fp16.initial_scale_power=18 --set fp16.loss_scale_window=3 --set eval_interval=2 \
    --set checkpoint_factor=3 --set checkpoint_seconds=0.001 --set keep_last_n_checkpoints=2";

#[test]
fn a_run_that_is_killed_at_random_ends_as_an_unbroken_one() {
    let wanted: u32 = std::env::var("NEOX8_KILLS").map_or(8, |count| count.parse().unwrap());
    let project = Project::new();
    project.write("other.txt", (0..400).map(|n| format!("{n:x} is {n}.\n")).collect::<String>());
    let train = |run: &str| format!("train tiny.yml --out {run} {HARD}");
    let started = Instant::now();
    project.run(&format!("{} --set checkpoint_seconds=0", train("whole")));
    let step_time = started.elapsed() / STEPS;
    let saved_step = |run: &str| -> Option<u32> {
        project.latest(run).map(|name| name["global_step".len()..].parse().unwrap())
    };

    let mut random = Mt::new(7);
    let (mut kills, mut in_saves, mut hangups, mut on_timed, mut runs) = (0, 0, 0, 0, 0);
    let is_enough = |kills, in_saves| kills >= wanted && in_saves >= wanted.div_ceil(4);
    while !is_enough(kills, in_saves) {
        runs += 1;
        assert!(runs <= wanted, "only {in_saves} of {kills} kills have met a save");
        let run = format!("run{runs}");
        let draft = project.path(&run).join("checkpoint.partial");
        loop {
            let before = saved_step(&run);
            let mut command = with_hangup(project.command(&train(&run)), libc::SIG_DFL);
            let log = File::create(project.path("log")).unwrap();
            let mut child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
            if !is_enough(kills, in_saves) {
                let mut share = || f64::from(random.next_u32()) / f64::from(u32::MAX);
                // One kill in four is a hangup, which comes once the run has begun.
                let hangs_up = kills % 4 == 2;
                while hangs_up
                    && !String::from_utf8_lossy(&project.read("log")).contains(" steps of ")
                    && child.try_wait().unwrap().is_none()
                {
                    sleep(Duration::from_micros(100));
                }
                sleep(step_time.mul_f64(4.0 * share()));
                // Every other kill waits for a save, or for the pruning that follows one.
                while kills % 2 == 1 && !draft.exists() && child.try_wait().unwrap().is_none() {
                    sleep(Duration::from_micros(100));
                }
                sleep(Duration::from_millis(5).mul_f64(share()));
                if !hangs_up {
                    child.kill().unwrap();
                } else if child.try_wait().unwrap().is_none() {
                    // SAFETY: the child has not been waited for, so the number is still its own.
                    assert_eq!(unsafe { libc::kill(child.id() as i32, libc::SIGHUP) }, 0);
                }
            }
            let status = child.wait().unwrap();
            let log = String::from_utf8_lossy(&project.read("log")).into_owned();
            assert!(status.success() || matches!(status.signal(), Some(1 | 9)), "{status}\n{log}");
            assert!(!log.contains("damaged") && saved_step(&run) >= before, "{log}");
            if before.is_some() && log.contains("saved") {
                assert_names(&log, &["resumed from"]);
            }
            if status.success() {
                break;
            }
            kills += 1;
            if status.signal() == Some(1) {
                hangups += 1;
                let trained = project.column(&run, "step").pop().map(|step| step as u32);
                assert_eq!(saved_step(&run), trained, "a hangup loses no step\n{log}");
            }
            // Off the schedule, and with no validation to make it the best.
            let is_timed = |step: u32| !step.is_multiple_of(2) && !step.is_multiple_of(3);
            let saved = saved_step(&run).filter(|&step| Some(step) > before);
            on_timed += u32::from(status.signal() == Some(9) && saved.is_some_and(is_timed));
            // A draft that an earlier kill left is gone by the time that a run has its model.
            in_saves += u32::from(draft.exists() && log.contains("resumed from"));
        }
        assert!(project.tensors(&run) == project.tensors("whole"), "{run}");
        assert_eq!(project.metrics(&run), project.metrics("whole"), "{run}");
        let best = |run: &str| {
            project.run(&format!("export {run} --step best --to best-{runs}/{run}"));
            project.read(&format!("best-{runs}/{run}/model.safetensors"))
        };
        assert!(best(&run) == best("whole"), "{run}");
        // The last two on the schedule or from a hangup, and the best: no rolling one is left.
        assert!(project.saved_steps(&run).len() <= 3, "{:?}", project.saved_steps(&run));
        assert_eq!(
            project.read(&format!("{run}/precision.jsonl")),
            project.read("whole/precision.jsonl")
        );
    }
    println!(
        "{kills} kills, {hangups} of them by SIGHUP and {in_saves} in a save or in pruning, over {runs} runs; {on_timed} left a timed save as the newest"
    );
}
