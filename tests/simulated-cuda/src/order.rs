//! Which work is sure to follow which, by vector clocks over the streams.

use crate::Outcome;
use crate::memory::Footprint;

/// For each stream, how many pieces of its work are behind a point.
#[derive(Clone, Default)]
pub struct Clock(Vec<usize>);

impl Clock {
    fn of(&self, stream: usize) -> usize {
        self.0.get(stream).copied().unwrap_or(0)
    }

    /// Returns whether that moved it on.
    fn join(&mut self, other: &Self) -> bool {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        let is_behind = self.0.iter().zip(&other.0).any(|(own, other)| own < other);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = other.max(*own));
        is_behind
    }
}

struct Work {
    number: usize,
    name: String,
    footprint: Footprint,
}

#[derive(Default)]
struct Stream {
    clock: Clock,
    /// What the host does not know to be done.
    under_way: Vec<Work>,
}

#[derive(Default)]
pub struct Order {
    streams: Vec<Stream>,
    host: Clock,
}

impl Order {
    pub fn new_stream(&mut self) -> usize {
        let clock = Clock(vec![0; self.streams.len() + 1]);
        self.streams.push(Stream { clock, under_way: Vec::new() });
        self.streams.len() - 1
    }

    /// The point that follows all work in `stream` so far.
    pub fn end_of(&self, stream: usize) -> Clock {
        self.streams[stream].clock.clone()
    }

    pub fn end_of_all(&self) -> Clock {
        Clock(self.streams.iter().enumerate().map(|(index, it)| it.clock.of(index)).collect())
    }

    pub fn stream_waits(&mut self, stream: usize, point: &Clock) {
        self.streams[stream].clock.join(point);
    }

    /// Returns whether there was anything to wait for.
    pub fn host_waits(&mut self, point: &Clock) -> bool {
        for (index, stream) in self.streams.iter_mut().enumerate() {
            stream.under_way.retain(|work| work.number > point.of(index));
        }
        self.host.join(point)
    }

    /// Adds work to `stream`. It must share no written byte with work that may run at the same time.
    pub fn add(&mut self, stream: usize, name: &str, footprint: Footprint) -> Outcome {
        let (clock, Footprint { read, written }) = (self.end_of(stream), &footprint);
        for (index, other) in self.streams.iter().enumerate() {
            let unordered = other.under_way.iter().rev();
            for work in unordered.take_while(|work| work.number > clock.of(index)) {
                for (ours, verb, theirs, deed) in [
                    (read, "reads", &work.footprint.written, "writes"),
                    (written, "writes", &work.footprint.written, "writes"),
                    (written, "writes", &work.footprint.read, "reads"),
                ] {
                    if let Some(address) = ours.common(theirs) {
                        return Err(format!(
                            "it {verb} {address:#x} in stream {stream}, and is not ordered after \
                             {}, which {deed} it in stream {index}",
                            work.name
                        ));
                    }
                }
            }
        }
        let Stream { clock, under_way } = &mut self.streams[stream];
        clock.0[stream] += 1;
        under_way.push(Work { number: clock.0[stream], name: name.to_owned(), footprint });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Memory;

    /// Stream 0 and then stream 1 each write or read one byte, with `between` in between.
    fn two_streams(writes: [bool; 2], between: impl Fn(&mut Order, &Clock)) -> Outcome {
        let (mut order, mut memory) = (Order::default(), Memory::new(0, 1));
        let address = memory.allocate(1).unwrap();
        memory.write(address, &[1])?;
        memory.take_footprint();
        let [first, second, _] = [(); 3].map(|()| order.new_stream());
        let mut touch = |writes| {
            match writes {
                true => memory.write(address, &[2]).unwrap(),
                false => assert_eq!(memory.read(address, 1).unwrap().len(), 1),
            }
            memory.take_footprint()
        };
        order.add(first, "one", touch(writes[0]))?;
        let point = order.end_of(first);
        between(&mut order, &point);
        order.add(second, "other", touch(writes[1]))
    }

    #[test]
    fn streams_that_share_a_written_byte_must_be_ordered() {
        assert_eq!(two_streams([false, false], |_, _| {}), Ok(()));
        for writes in [[true, false], [false, true], [true, true]] {
            let wrong_stream = two_streams(writes, |order, point| order.stream_waits(2, point));
            assert!(wrong_stream.unwrap_err().contains("is not ordered after one"));
            assert_eq!(two_streams(writes, |order, point| order.stream_waits(1, point)), Ok(()));
            assert_eq!(
                two_streams(writes, |order, point| assert!(order.host_waits(point))),
                Ok(())
            );
            let through_a_third = two_streams(writes, |order, point| {
                order.stream_waits(2, point);
                order.stream_waits(1, &order.end_of(2));
            });
            assert_eq!(through_a_third, Ok(()));
        }
    }
}
