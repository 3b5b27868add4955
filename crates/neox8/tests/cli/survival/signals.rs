use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStderr, Command, Stdio};

use crate::{Project, assert_names};

/// Far more steps than any test waits for.
const ENDLESS: &str = "train tiny.yml --set train_iters=100000 --set extra_save_iters=[1]";

/// A trainer that does not outlive its test.
struct Running {
    child: Child,
    notes: Lines<BufReader<ChildStderr>>,
}

impl Running {
    fn start(project: &Project, line: &str) -> Self {
        let mut command = project.command(line);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let notes = BufReader::new(child.stderr.take().unwrap()).lines();
        Self { child, notes }
    }

    #[track_caller]
    fn wait_for(&mut self, words: &str) -> String {
        let found = self.notes.by_ref().map(Result::unwrap).find(|line| line.contains(words));
        found.unwrap_or_else(|| panic!("it ended without saying {words:?}"))
    }

    fn send(&self, signal: &str) {
        let kill = format!("kill -{signal} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    fn final_signal(mut self) -> Option<i32> {
        self.child.wait().unwrap().signal()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn a_signal_finishes_the_step_and_saves_and_the_run_resumes_exactly() {
    let project = Project::new();
    for (signal, number) in [("INT", 2), ("TERM", 15)] {
        let mut running = Running::start(&project, &format!("{ENDLESS} --out {signal}"));
        running.wait_for("saved");
        while project.read(&format!("{signal}/metrics.jsonl")).split(|&it| it == b'\n').count() < 3
        {
            std::thread::yield_now();
        }
        running.send(signal);
        let farewell = running.wait_for("stopped at step");
        assert_eq!(running.final_signal(), Some(number));
        let step = *project.column(signal, "step").last().unwrap();
        assert_names(&farewell, &[&format!("the last checkpoint is that of step {step}")]);

        let (whole, end) = (format!("whole-{signal}"), step + 2.0);
        for run in [signal, &whole] {
            project.run(&format!("{ENDLESS} --out {run} --set exit_interval={end}"));
        }
        assert!(project.tensors(signal) == project.tensors(&whole));
        assert_eq!(project.metrics(signal), project.metrics(&whole));
    }
}

#[test]
fn a_signal_does_not_wait_for_an_evaluation() {
    let project = Project::new();
    let slow = "--set train_iters=1 --set eval_iters=100000";
    let mut running = Running::start(&project, &format!("train tiny.yml --out run {slow}"));
    running.wait_for("saved");
    running.send("TERM");
    running.wait_for("stopped at step 1");
    assert_eq!(running.final_signal(), Some(15));
    assert_eq!(project.metrics("run").len(), 1);
}

#[test]
fn a_second_ctrl_c_exits_at_once() {
    let project = Project::new();
    project.run(&format!("{ENDLESS} --out run --set exit_interval=1"));
    // The next save will wait for ever on a pipe that nobody reads.
    let made = Command::new("mkfifo").arg(project.path("run/latest.partial")).status();
    assert!(made.unwrap().success());
    let mut running =
        Running::start(&project, &format!("{ENDLESS} --out run --set exit_interval=2"));
    while !project.path("run/checkpoint.partial").exists() {
        assert!(running.child.try_wait().unwrap().is_none());
        std::thread::yield_now();
    }
    running.send("INT");
    running.wait_for("Ctrl-C again");
    running.send("TERM");
    running.send("INT");
    assert_eq!(running.final_signal(), Some(2));
    assert_eq!(project.latest("run").unwrap(), "global_step1");
}

#[test]
fn a_folder_is_locked_for_as_long_as_its_trainer_lives() {
    let project = Project::new();
    let train = format!("{ENDLESS} --out run");
    let mut running = Running::start(&project, &train);
    running.wait_for("saved");
    let holder = format!("another trainer (process {}) is using run", running.child.id());
    assert_names(&project.error(&train, 2), &["--out", &holder]);
    let shared_logs = "train tiny.yml --out other --set log_dir=./run";
    assert_names(&project.error(shared_logs, 2), &["--set log_dir", "another trainer"]);
    // Reading needs no lock.
    project.run("eval run --data corpus.jsonl --device cpu --max-samples 1");

    running.child.kill().unwrap();
    assert_names(&project.run(&format!("{train} --set exit_interval=2")).stderr, &["resumed"]);
}
