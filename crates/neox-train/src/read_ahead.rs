//! An iterator that runs on a thread of its own, a bounded distance ahead of its reader.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};
use std::{io, panic};

/// The same items in the same order. Once this is dropped, the thread stops at its next item.
pub(crate) struct ReadAhead<T> {
    ready: Receiver<T>,
    thread: Option<JoinHandle<()>>,
}

impl<T: Send + 'static> ReadAhead<T> {
    /// Keeps up to `depth` of `items` ready.
    pub fn spawn(
        mut items: impl Iterator<Item = T> + Send + 'static,
        depth: usize,
    ) -> io::Result<Self> {
        let (sender, ready) = sync_channel(depth);
        let read = move || drop(items.try_for_each(|item| sender.send(item)));
        let thread = thread::Builder::new().name("read-ahead".to_owned()).spawn(read)?;
        Ok(Self { ready, thread: Some(thread) })
    }
}

impl<T> Iterator for ReadAhead<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        let item = self.ready.recv().ok();
        // A thread that has died must not pass for the end of the data.
        if item.is_none()
            && let Err(cause) = self.thread.take()?.join()
        {
            panic::resume_unwind(cause);
        }
        item
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn items_keep_their_order() {
        assert!(ReadAhead::spawn(0..1000, 3).unwrap().eq(0..1000));
    }

    #[test]
    fn it_reads_ahead_by_its_depth_and_stops_when_dropped() {
        let (report, reads) = channel();
        let items = (0..1000).inspect(move |&item| report.send(item).unwrap());
        let mut ahead = ReadAhead::spawn(items, 3).unwrap();
        assert_eq!(ahead.next(), Some(0));
        // One is taken, three are ready, and one waits for room.
        assert!(reads.iter().take(5).eq(0..5));
        drop(ahead);
        assert_eq!(reads.iter().count(), 0);
    }

    #[test]
    #[should_panic = "no third item"]
    fn a_panic_reaches_the_reader() {
        let items = (0..5).inspect(|&item| assert!(item < 2, "no third item"));
        ReadAhead::spawn(items, 3).unwrap().for_each(drop);
    }
}
