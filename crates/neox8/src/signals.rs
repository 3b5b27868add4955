//! Turns Ctrl-C, SIGTERM and SIGUSR1 into a request to finish the step, save and stop.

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
        for signal in [SIGINT, SIGTERM] {
            flag::register_usize(signal, received.clone(), signal as usize)?;
            flag::register(signal, stop.clone())?;
        }
        // `mpirun` passes this one on, whereas after the other two it kills its ranks within a second.
        #[cfg(unix)]
        flag::register(signal_hook::consts::SIGUSR1, stop.clone())?;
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

/// Makes a write past `ulimit -f` fail as one on a full disk does, where it would kill the process.
pub fn survive_file_size_limit() {
    // If this fails, the limit kills as it does any program.
    #[cfg(unix)]
    let _ = flag::register(signal_hook::consts::SIGXFSZ, Arc::default());
}
