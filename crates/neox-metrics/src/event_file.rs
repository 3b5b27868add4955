//! TensorBoard's event files: protocol buffers in TFRecord framing.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use prost::Message;

use crate::files::put_back;

/// The fields of `tensorflow.Event` that scalars need.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, or a zero would be left out and the entry would have no value at all.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

const SESSION_START: i32 = 1;

pub(super) struct EventFile {
    path: PathBuf,
    file: File,
}

impl EventFile {
    /// A new file in `folder`. TensorBoard forgets what earlier files hold from `first_step` on.
    pub fn create(folder: &Path, first_step: u64) -> io::Result<Self> {
        // Files are read in the order of their names.
        let time = now();
        let (seconds, nanos) = (time.as_secs(), time.subsec_nanos());
        let name = format!("events.out.tfevents.{seconds:010}.{nanos:09}.neox8");
        fs::create_dir_all(folder)?;
        let path = folder.join(name);
        let mut file = Self { file: File::create_new(&path)?, path };
        file.append(
            0,
            Event { file_version: Some("brain.Event:2".to_owned()), ..Event::default() },
        )?;
        let session_log = Some(SessionLog { status: SESSION_START });
        file.append(first_step, Event { session_log, ..Event::default() })?;
        Ok(file)
    }

    pub fn scalars(&mut self, step: u64, scalars: Vec<(String, f64)>) -> io::Result<()> {
        let scalar = |(tag, value)| Scalar { tag, simple_value: Some(value as f32) };
        let summary = Some(Summary { value: scalars.into_iter().map(scalar).collect() });
        self.append(step, Event { summary, ..Event::default() })
    }

    pub fn put_back(&mut self) -> io::Result<()> {
        put_back(&mut self.file, &self.path)
    }

    fn append(&mut self, step: u64, event: Event) -> io::Result<()> {
        let event = Event { wall_time: now().as_secs_f64(), step: step as i64, ..event };
        self.file.write_all(&frame(&event.encode_to_vec()))
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The length and the data, each followed by its masked CRC-32C.
fn frame(data: &[u8]) -> Vec<u8> {
    let check =
        |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &check(&length), data, &check(data)].concat()
}
