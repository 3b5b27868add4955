use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStderr, Command, Stdio};

use crate::{Project, assert_names};

/// Far more steps than any test waits for.
pub(super) const ENDLESS: &str =
    "train tiny.yml --set train_iters=100000 --set extra_save_iters=[1]";

/// `command`, with SIGHUP set to `action` whatever the tests were started with.
pub(super) fn with_hangup(mut command: Command, action: libc::sighandler_t) -> Command {
    // SAFETY: `signal` may be called between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGHUP, action);
            Ok(())
        })
    };
    command
}

/// A trainer that does not outlive its test.
pub(super) struct Running {
    pub child: Child,
    notes: Lines<BufReader<ChildStderr>>,
}

impl Running {
    pub fn start(project: &Project, line: &str) -> Self {
        Self::spawn(&mut with_hangup(project.command(line), libc::SIG_DFL))
    }

    fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let notes = BufReader::new(child.stderr.take().unwrap()).lines();
        Self { child, notes }
    }

    #[track_caller]
    pub fn wait_for(&mut self, words: &str) -> String {
        let found = self.notes.by_ref().map(Result::unwrap).find(|line| line.contains(words));
        found.unwrap_or_else(|| panic!("it ended without saying {words:?}"))
    }

    pub fn send(&self, signal: &str) {
        let kill = format!("kill -{signal} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn final_signal(mut self) -> Option<i32> {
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
    for (signal, number) in [("INT", Some(2)), ("TERM", Some(15)), ("HUP", Some(1)), ("USR2", None)]
    {
        let mut running = Running::start(&project, &format!("{ENDLESS} --out {signal}"));
        running.wait_for("saved");
        while project.read(&format!("{signal}/metrics.jsonl")).split(|&it| it == b'\n').count() < 3
        {
            std::thread::yield_now();
        }
        running.send(signal);
        let farewell = running.wait_for("stopped at step");
        assert_eq!(running.final_signal(), number);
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
fn a_run_under_nohup_goes_on_after_a_hangup() {
    let project = Project::new();
    let command = project.command(&format!("{ENDLESS} --out run --set checkpoint_factor=1"));
    let mut running = Running::spawn(&mut with_hangup(command, libc::SIG_IGN));
    running.wait_for("saved");
    running.send("HUP");
    let later = project.saved_steps("run").pop().unwrap() + 3;
    running.wait_for(&format!("saved run/global_step{later}"));
    running.send("TERM");
    assert_eq!(running.final_signal(), Some(15));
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
