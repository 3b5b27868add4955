//! What happens to one rank, and must reach all.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::Duration;

use super::layouts::{ZERO_3, flags};
use super::{FP16_BOUNDS, TRAIN, WHOLE, stage};
use crate::survival::divergence::{FINE_TUNE, RARE, poisoned};
use crate::{Project, assert_names, finish};

/// The one error message of a launch that must exit with `code`.
#[track_caller]
fn error(mut command: Command, code: i32) -> String {
    let stderr = finish(&mut command, code).stderr;
    assert_eq!(stderr.matches("error:").count(), 1, "{stderr}");
    stderr
}

pub(super) fn signal(name: &str, process: impl ToString) {
    finish(Command::new("sh").args(["-c", "kill -$0 $1", name, &process.to_string()]), 0);
}

impl Project {
    /// Starts ranks that save every step. Returns `mpirun` and each rank's process once there is a new
    /// checkpoint.
    fn start(&self, ranks: usize, line: &str, run: &str) -> (Child, Vec<String>) {
        let (log, before) = (File::create(self.path("log")).unwrap(), self.latest(run));
        let mut command = self.mpirun(ranks, &format!("{line} --out {run}"));
        let mut mpirun = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        while self.latest(run) == before {
            assert!(mpirun.try_wait().unwrap().is_none(), "{}", self.log());
            sleep(Duration::from_millis(5));
        }
        let children =
            finish(Command::new("pgrep").args(["-P", &mpirun.id().to_string()]), 0).stdout;
        let is_rank = |process: &&str, rank| {
            let variables = fs::read(format!("/proc/{process}/environ")).unwrap();
            String::from_utf8_lossy(&variables).contains(&format!("OMPI_COMM_WORLD_RANK={rank}\0"))
        };
        let process = |rank| children.lines().find(|it| is_rank(it, rank)).unwrap().to_owned();
        (mpirun, (0..ranks).map(process).collect())
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&self.read("log")).into_owned()
    }
}

#[test]
fn an_overflow_on_one_rank_skips_the_step_on_all() {
    // One token's row is infinite, and so one micro batch now and then.
    let project = poisoned("embed_in.weight", 64 * usize::from(RARE));
    // At the config's own rate the loss spikes, and any two roundings part ways.
    let train = format!(
        "{FINE_TUNE} --device cpu --set global_num_gpus=2 --set gradient_accumulation_steps=1 \
         --set optimizer.params.lr=1e-3"
    );
    let patient = format!("{train} --set quantization.divergence.max_skips=9");
    let skips = |run: &str| -> Vec<_> {
        project.metrics(run).iter().map(|row| row["skipped"] == true).collect()
    };
    project.run(&format!("{patient} --out one"));
    assert!((1..5).contains(&skips("one").iter().filter(|&&skipped| skipped).count()));
    for number in 0..4 {
        project.run_on(2, &format!("{patient} {} --out two{number}", stage(number)));
        assert_eq!(skips(&format!("two{number}")), skips("one"));
        assert!(project.gaps(&format!("two{number}"), "one")[0] < FP16_BOUNDS[0]);
    }

    let alone = project.error(&train, 1);
    assert_names(&error(project.mpirun(2, &train), 1), &[&alone]);
    let split = format!("{train} --set model_parallel_size=2 --set global_num_gpus=4");
    assert_names(&error(project.mpirun(4, &split), 1), &[&alone]);
    let chained =
        format!("{train} --set pipe_parallel_size=2 --set global_num_gpus=4 {}", stage(3));
    assert_names(&error(project.mpirun(4, &chained), 1), &[&alone]);
    project.run_on(4, &format!("{chained} --out again --set quantization.divergence.rollbacks=4"));
    let printed =
        project.run_on(4, &format!("{split} --out back --set quantization.divergence.rollbacks=4"));
    assert_names(&printed.stderr, &["rollback 1 of 4"]);
}

#[test]
fn a_rank_without_the_same_files_stops_all_before_they_start() {
    let (project, train) = (Project::new(), format!("{TRAIN} --out run --set train_iters=2"));
    let launch = || project.mpirun_each(&[(".", &train), ("other", &train)]);
    fs::create_dir(project.path("other")).unwrap();
    // It is not even in step with the leader, which waits for its checks.
    assert_names(&error(launch(), 2), &["rank 1:", "tiny.yml"]);
    project.write("other/tiny.yml", project.read("tiny.yml"));
    assert_names(&error(launch(), 2), &["rank 1:", "corpus.jsonl"]);
    project.write("other/corpus.jsonl", project.read("corpus.jsonl").repeat(2));
    assert_names(&error(launch(), 2), &["rank 1:", "the same data"]);
    project.write("other/corpus.jsonl", project.read("corpus.jsonl"));
    let saves_more = format!("{train} --set checkpoint_factor=1");
    let mixed = project.mpirun_each(&[(".", &train), ("other", &saves_more)]);
    assert_names(&error(mixed, 2), &["rank 1:", "the same settings"]);
    finish(&mut launch(), 0);
    assert_names(&error(launch(), 2), &["rank 1:", "the same checkpoint", "shared disk"]);
}

#[test]
fn a_rank_that_cannot_read_a_sample_stops_all_after_a_save() {
    let project = Project::new();
    project.run("preprocess --input corpus.jsonl --output-prefix data --tokenizer bytes");
    let train = format!(
        "{TRAIN} {WHOLE} {} --data data_text_document --out run --set train_iters=500 --set checkpoint_factor=1 --set eval_iters=0",
        stage(1)
    );
    fs::create_dir(project.path("other")).unwrap();
    for file in ["tiny.yml", "data_text_document.idx", "data_text_document.bin"] {
        project.write(&format!("other/{file}"), project.read(file));
    }
    let log = File::create(project.path("log")).unwrap();
    let mut command = project.mpirun_each(&[(".", &train), ("other", &train)]);
    let mut mpirun = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
    while project.latest("run").is_none() && mpirun.try_wait().unwrap().is_none() {
        sleep(Duration::from_millis(5));
    }
    project.write("other/data_text_document.bin", "");
    assert_eq!(mpirun.wait().unwrap().code(), Some(2), "{}", project.log());
    let steps = project.column("run", "loss").len();
    assert_names(
        &project.log(),
        &["error: rank 1:", "data_text_document.bin", &format!("is that of step {steps}\n")],
    );
}

#[test]
fn a_leader_that_cannot_save_stops_all_and_keeps_the_last_checkpoint() {
    let project = Project::new();
    let train =
        format!("{TRAIN} {} --set train_iters=4 --set checkpoint_seconds=0 --out run", stage(1));
    project.run_on(4, &format!("{train} --set exit_interval=2"));
    let before = project.tensors("run");
    fs::create_dir(project.path("run/latest.partial")).unwrap();
    assert_names(
        &error(project.mpirun(4, &train), 1),
        &["cannot write run/global_step4", "is that of step 2"],
    );
    assert!(project.tensors("run") == before);
}

#[test]
fn a_rank_that_is_killed_or_hangs_or_is_told_to_stop_costs_no_step() {
    let project = Project::new();
    let train = format!(
        "{TRAIN} {WHOLE} {} --set train_iters=40 --set checkpoint_factor=1 --set keep_last_n_checkpoints=2",
        stage(1)
    );
    project.run_on(2, &format!("{train} --out whole"));
    for (name, code, words) in [
        ("KILL", 137, "rank 1 with PID"),
        ("STOP", 1, "error: rank 0: rank 1 has not answered for 5 s"),
        ("USR1", 0, "stopped at step"),
    ] {
        let (mut mpirun, ranks) = project.start(2, &format!("{train} --rank-timeout 5"), name);
        signal(name, &ranks[1]);
        assert_eq!(mpirun.wait().unwrap().code(), Some(code), "{}", project.log());
        assert_names(&project.log(), &[words]);
        assert_names(
            &project.run_on(2, &format!("{train} --out {name}")).stderr,
            &["resumed from"],
        );
        assert!(project.tensors(name) == project.tensors("whole"), "{name}");
        assert_eq!(project.metrics(name), project.metrics("whole"), "{name}");
    }
}

/// The first rank waits for the second, which waits for the third.
#[test]
fn a_rank_that_hangs_is_named_by_those_that_never_talk_to_it() {
    let (project, (ranks, layout)) = (Project::new(), flags(([4, 1, 1], "num_layers=4")));
    let train = format!(
        "{TRAIN} {layout} --set train_iters=999 --set checkpoint_factor=1 --rank-timeout 4"
    );
    let (mut mpirun, processes) = project.start(ranks, &train, "run");
    signal("STOP", &processes[2]);
    assert_eq!(mpirun.wait().unwrap().code(), Some(1), "{}", project.log());
    let log = project.log();
    let mut errors = log.lines().filter(|line| line.starts_with("error:")).peekable();
    assert!(
        errors.peek().is_some()
            && errors.all(|it| it.ends_with(": rank 2 has not answered for 4 s")),
        "{log}"
    );
}

#[test]
#[ignore = "takes a minute"]
fn thirty_kills_of_random_ranks_lose_only_the_steps_since_the_last_save() {
    let (project, (ranks, layout)) = (Project::new(), flags(([2, 1, 2], ZERO_3)));
    let train = format!(
        "{TRAIN} {layout} --set train_iters=150 --set gradient_accumulation_steps=1 --set checkpoint_factor=1 \
         --set keep_last_n_checkpoints=2"
    );
    project.run_on(ranks, &format!("{train} --out whole"));
    for kill in 0..30 {
        let (mut mpirun, processes) = project.start(ranks, &train, "run");
        let (saved, bits) = (project.saved_steps("run"), neox_model::RandomKey::new(7).bits(kill));
        sleep(Duration::from_millis(bits % 40));
        let victim = (bits >> 32) as usize % ranks;
        signal("KILL", &processes[victim]);
        assert_eq!(mpirun.wait().unwrap().code(), Some(137), "{}", project.log());
        assert_names(&project.log(), &[&format!("rank {victim} with PID")]);
        assert!(project.saved_steps("run").last() >= saved.last());
    }
    project.run_on(ranks, &format!("{train} --out run"));
    assert!(project.tensors("run") == project.tensors("whole"));
    assert_eq!(project.metrics("run"), project.metrics("whole"));
}

#[test]
fn a_launcher_that_mpi_does_not_know_is_refused() {
    let mut command = Project::new().command(TRAIN);
    command.current_dir("/").env("SLURM_STEP_NUM_TASKS", "2");
    assert_names(&error(command, 2), &["2 processes were started, but MPI joined 1", "--mpi=pmix"]);
}
