//! Turns Ctrl-C, a closed terminal and a scheduler's signals into a request to finish the step, save and stop.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{io, process, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use crate::output::note;

/// `timeout` and other launchers send one interrupt twice: to the process, and to its group.
const ECHO: Duration = Duration::from_millis(100);
/// Windows has nothing that waits for a signal.
const POLL: Duration = Duration::from_millis(20);

pub struct Signals {
    /// Set once a signal has come.
    pub stop: Arc<AtomicBool>,
    received: Arc<AtomicUsize>,
}

impl Signals {
    /// From now on, only a second Ctrl-C ends the process at once. A scheduler may repeat its
    /// SIGTERM, and has SIGKILL for when it means it.
    pub fn catch(speaks: bool) -> io::Result<Self> {
        let (stop, received) = (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default());
        let insists = Arc::<AtomicBool>::default();
        flag::register_conditional_default(SIGINT, insists.clone())?;
        #[cfg_attr(not(unix), expect(unused_mut))]
        let mut endings = vec![SIGINT, SIGTERM];
        #[cfg(unix)]
        {
            use signal_hook::consts::{SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};
            // A run under `nohup` is meant to outlive its terminal.
            endings.extend([SIGHUP, SIGXCPU].into_iter().filter(|&signal| !is_ignored(signal)));
            // Schedulers give notice with these, and `mpirun` passes them on.
            for signal in [SIGUSR1, SIGUSR2] {
                flag::register(signal, stop.clone())?;
            }
            survive_dead_terminal()?;
            silence_dead_keyboard()?;
        }
        for signal in endings {
            flag::register_usize(signal, received.clone(), signal as usize)?;
            flag::register(signal, stop.clone())?;
        }
        let watched = received.clone();
        thread::Builder::new().name("signals".to_owned()).spawn(move || {
            while watched.load(Relaxed) == 0 {
                thread::sleep(POLL);
            }
            thread::sleep(ECHO);
            insists.store(true, Relaxed);
            if speaks {
                note("\nstopping after this step; Ctrl-C again exits at once, without saving");
            }
        })?;
        Ok(Self { stop, received })
    }

    /// Ends the process by the signal that came, if one did, so that a script around it stops too.
    pub fn pass_on(self) {
        if let signal @ 1.. = self.received.load(Relaxed) as c_int {
            let _ = low_level::emulate_default_handler(signal);
            process::exit(128 + signal);
        }
    }
}

#[cfg(unix)]
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// The dashboard's thread panics when its terminal has gone, and prints as it unwinds. That would
/// be a second panic, which aborts the process before it has saved. So after the first, what is
/// written to such a terminal is discarded.
#[cfg(unix)]
fn survive_dead_terminal() -> io::Result<()> {
    use std::io::IsTerminal;
    use std::os::fd::AsRawFd;

    let (sink, report) = (std::fs::File::create("/dev/null")?, std::panic::take_hook());
    let was_terminal = io::stderr().is_terminal();
    std::panic::set_hook(Box::new(move |panic| {
        if was_terminal && !io::stderr().is_terminal() {
            // SAFETY: both descriptors are open, and stay so.
            unsafe { libc::dup2(sink.as_raw_fd(), libc::STDERR_FILENO) };
        }
        report(panic);
    }));
    Ok(())
}

/// The dashboard's thread reads keys until it is told that there are none for now, which a closed
/// terminal never says. The process would spin for good, and keep its run's lock. So such a terminal
/// is replaced by an input on which nothing ever comes.
#[cfg(unix)]
fn silence_dead_keyboard() -> io::Result<()> {
    use std::io::IsTerminal;
    use std::os::fd::AsRawFd;

    if !io::stdin().is_terminal() {
        return Ok(());
    }
    let silent = std::os::unix::net::UnixDatagram::unbound()?;
    silent.set_nonblocking(true)?;
    thread::Builder::new().name("terminal".to_owned()).spawn(move || {
        while io::stdin().is_terminal() {
            thread::sleep(POLL);
        }
        // SAFETY: both descriptors are open.
        unsafe { libc::dup2(silent.as_raw_fd(), libc::STDIN_FILENO) };
    })?;
    Ok(())
}

/// Makes a write past `ulimit -f` fail as one on a full disk does, where it would kill the process.
pub fn survive_file_size_limit() {
    // If this fails, the limit kills as it does any program.
    #[cfg(unix)]
    let _ = flag::register(signal_hook::consts::SIGXFSZ, Arc::default());
}
