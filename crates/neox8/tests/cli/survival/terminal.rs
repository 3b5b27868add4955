//! Runs on a terminal of their own.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::ptr::null_mut;

use super::signals::{ENDLESS, with_hangup};
use crate::{Project, assert_names};

/// Steps so long that the dashboard is drawn again before one ends.
const SLOW: &str = "--set eval_iters=0 --set gradient_accumulation_steps=100";

/// A pseudo-terminal: the window's side, and the program's.
fn open_terminal() -> [File; 2] {
    let mut size = libc::winsize { ws_row: 40, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 };
    let mut ends = [0; 2];
    // SAFETY: the pointers are valid or null, and the descriptors that come back are ours alone.
    let ends = unsafe {
        let [window, terminal] = &mut ends;
        assert_eq!(libc::openpty(window, terminal, null_mut(), null_mut(), &raw mut size), 0);
        ends.map(|end| File::from_raw_fd(end))
    };
    // Unlike the originals, copies are not handed on to other tests' processes.
    ends.map(|end| end.try_clone().unwrap())
}

/// Starts `line` as a terminal window would, and returns the window's side.
fn open_window(project: &Project, line: &str) -> (Child, File) {
    let [window, terminal] = open_terminal();
    (start(project, line, terminal.try_clone().unwrap(), terminal), window)
}

fn start(project: &Project, line: &str, keyboard: File, screen: File) -> Child {
    let mut command = with_hangup(project.command(line), libc::SIG_DFL);
    command.stdin(keyboard).stdout(screen.try_clone().unwrap());
    command.stderr(screen).env("TERM", "xterm");
    // SAFETY: these calls may be made between fork and exec.
    unsafe {
        command.pre_exec(|| {
            // A process that hangs then fails its test.
            libc::alarm(300);
            libc::setsid();
            match libc::ioctl(libc::STDIN_FILENO, libc::TIOCSCTTY as _, 0) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        })
    };
    command.spawn().unwrap()
}

/// Reads the screen until `is_done`, or until the process has left it.
fn watch(window: &mut File, is_done: impl Fn(&str) -> bool) -> String {
    let (mut screen, mut piece) = (String::new(), [0; 4096]);
    while !is_done(&screen)
        && let Ok(length @ 1..) = window.read(&mut piece)
    {
        screen += &String::from_utf8_lossy(&piece[..length]);
    }
    screen
}

fn has_trained(project: &Project) -> bool {
    let rows = std::fs::read_to_string(project.path("run/metrics.jsonl"));
    rows.is_ok_and(|rows| rows.lines().count() > 2)
}

#[test]
fn a_run_whose_terminal_is_closed_saves_its_last_step() {
    for display in ["--set log_interval=1", "--dashboard"] {
        let project = Project::new();
        let (mut child, mut window) =
            open_window(&project, &format!("{ENDLESS} --out run {SLOW} {display}"));
        watch(&mut window, |_| has_trained(&project));
        drop(window);
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGHUP), "{display}");
        let step = project.column("run", "step").pop().unwrap();
        assert_eq!(project.latest("run").unwrap(), format!("global_step{step}"), "{display}");
    }
}

/// As when a terminal closes just after the dashboard was drawn, and before its keys are read.
#[test]
fn a_dashboard_that_loses_its_keyboard_first_saves_and_exits() {
    let project = Project::new();
    let ([keys, keyboard], [mut window, screen]) = (open_terminal(), open_terminal());
    let line = format!("{ENDLESS} --out run {SLOW} --dashboard");
    let mut child = start(&project, &line, keyboard, screen);
    watch(&mut window, |_| has_trained(&project));
    drop(keys);
    watch(&mut window, |_| false);
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGHUP));
    let step = project.column("run", "step").pop().unwrap();
    assert_eq!(project.latest("run").unwrap(), format!("global_step{step}"));
}

#[test]
fn the_dashboard_stops_with_0_and_aborts_with_1() {
    for (keys, code, words) in [("qs", 0, "stopped at step"), ("qk", 1, "error: aborted")] {
        let project = Project::new();
        let (mut child, mut window) =
            open_window(&project, &format!("{ENDLESS} --out run --dashboard"));
        watch(&mut window, |_| has_trained(&project));
        window.write_all(keys.as_bytes()).unwrap();
        let screen = watch(&mut window, |_| false);
        assert_eq!(child.wait().unwrap().code(), Some(code), "{screen}");
        assert!(screen.contains(words) && !screen.contains("panicked"), "{screen}");
    }
}

/// All that `command` prints, if only its standard output is a terminal.
fn standard_output(mut command: Command) -> String {
    let [mut window, terminal] = open_terminal();
    let mut child = command.stdout(terminal).stderr(Stdio::null()).spawn().unwrap();
    drop(command);
    let screen = watch(&mut window, |_| false);
    assert!(child.wait().unwrap().success(), "{screen}");
    screen
}

#[test]
fn on_a_terminal_the_log_is_narrow_clears_the_bar_and_marks_each_new_best() {
    let project = Project::new();
    // The rate rises until it does harm. At so low a loss scale, no step overflows.
    let line = "train tiny.yml --out run --set train_iters=8 --set lr_decay_iters=8 \
                --set warmup=1 --set optimizer.params.lr=0.5 --set log_interval=2 \
                --set eval_interval=1 --set exit_interval=4 --set fp16.initial_scale_power=4";
    let (mut child, mut window) = open_window(&project, line);
    let first = watch(&mut window, |_| false);
    assert!(child.wait().unwrap().success(), "{first}");
    assert_names(&first, &["left\r\x1b[2Kstep 2/8  loss"]);
    let screen = first + &standard_output(project.command(line));
    let shown = screen.lines().map(|line| line.rsplit("\x1b[2K").next().unwrap());
    let log: Vec<_> =
        shown.filter(|line| line.starts_with("step ") && line.contains("/8")).collect();
    assert!(log.iter().all(|line| line.len() <= 100), "{log:#?}");

    let steps: Vec<_> = log.iter().filter(|line| line.contains("tok/s")).collect();
    let losses = project.column("run", "loss");
    assert_eq!(steps.len(), 4, "{log:#?}");
    for (line, pair) in steps.iter().zip(losses.chunks(2)) {
        assert_names(line, &[&format!("loss {:7.4}  lr ", (pair[0] + pair[1]) / 2.0), " MiB"]);
        assert_eq!(line.find("tok/s"), steps[0].find("tok/s"));
    }
    let validations = log.iter().filter(|line| line.contains("on validation data"));
    let marks: Vec<_> = validations.map(|line| line.ends_with("new best")).collect();
    let losses = project.column("run", "valid_loss");
    let is_best = |place: usize| losses[..place].iter().all(|&earlier| losses[place] < earlier);
    assert_eq!(marks, (0..8).map(is_best).collect::<Vec<_>>());
    assert!(marks[0] && !marks[4], "the resumed run must have a best to remember: {losses:?}");
}

#[test]
fn a_launchers_terminal_gets_the_log_of_gpt_neox() {
    let project = Project::new();
    let mut command = project.command("train tiny.yml --out run --set train_iters=1");
    command.env("OMPI_COMM_WORLD_SIZE", "1");
    assert!(standard_output(command).starts_with(" samples/sec: "));
}
