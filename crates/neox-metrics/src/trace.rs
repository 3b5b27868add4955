//! A trace in Chrome's JSON format, which Perfetto opens.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde_json::{Value, json};

use crate::{Phase, WriteError};

struct Span {
    step: u64,
    phase: Phase,
    time: Range<Instant>,
}

/// The phases of consecutive steps. They stay in memory, so that writing is no part of any.
pub struct Trace {
    title: String,
    spans: Vec<Span>,
}

impl Trace {
    /// An empty one.
    pub fn new(title: String) -> Self {
        Self { title, spans: Vec::new() }
    }

    /// Adds one phase of a step.
    pub fn add(&mut self, step: u64, phase: Phase, time: Range<Instant>) {
        self.spans.push(Span { step, phase, time });
    }

    /// Moves what has been added, if anything, to a file that is named for its steps.
    pub fn write(&mut self, folder: &Path) -> Result<Option<PathBuf>, WriteError> {
        let spans = std::mem::take(&mut self.spans);
        let (Some(first), Some(last)) = (spans.first(), spans.last()) else {
            return Ok(None);
        };
        // Whole microseconds, as rounded fractions could put a phase outside its step.
        let clock = |time: Instant| (time - first.time.start).as_micros() as u64;
        let slice = |name: &str, step: u64, start, end| -> Value {
            let (ts, dur) = (clock(start), clock(end) - clock(start));
            json!({
                "name": name, "ph": "X", "ts": ts, "dur": dur, "pid": 1, "tid": 1,
                "args": { "step": step },
            })
        };
        let mut events = vec![
            json!({ "name": "process_name", "ph": "M", "pid": 1, "args": { "name": self.title } }),
        ];
        for phases in spans.chunk_by(|a, b| a.step == b.step) {
            let (head, tail) = (&phases[0], &phases[phases.len() - 1]);
            events.push(slice("step", head.step, head.time.start, tail.time.end));
            for Span { step, phase, time } in phases {
                events.push(slice(&phase.to_string(), *step, time.start, time.end));
            }
        }
        let path = folder.join(format!("trace-{}-{}.json", first.step, last.step));
        let trace = json!({ "displayTimeUnit": "ms", "traceEvents": events });
        fs::create_dir_all(folder)
            .and_then(|()| fs::write(&path, format!("{trace}\n")))
            .map_err(WriteError::at(&path))?;
        Ok(Some(path))
    }
}
