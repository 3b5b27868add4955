//! Threads that stand in for processes, so that every backend's kernels meet the parallel code.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;

use burn::tensor::{Tensor, TensorData};
use burn_lowbit::{Collective, Pending, Ranks};

use crate::support::values;

/// A member that panics drops its channels, and so fails the others.
#[derive(Debug)]
struct Member {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Mutex<Vec<Receiver<Vec<u8>>>>,
}

fn group(size: usize) -> Vec<Arc<dyn Ranks>> {
    let mut to = vec![Vec::new(); size];
    let mut inboxes = |_| {
        let links = to.iter_mut().map(|outboxes| {
            let (sender, receiver) = channel();
            outboxes.push(sender);
            receiver
        });
        Mutex::new(links.collect())
    };
    let from: Vec<_> = (0..size).map(&mut inboxes).collect();
    let members = to.into_iter().zip(from).enumerate();
    members.map(|(rank, (to, from))| Arc::new(Member { rank, to, from }) as _).collect()
}

impl Ranks for Member {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.to.len()
    }

    fn start(&self, operation: Collective, bucket: Vec<Tensor<1>>) -> Pending {
        let run = |x: Tensor<1>| {
            let all = self.exchange(values(&x).into_iter().flat_map(f32::to_le_bytes).collect());
            let floats = |bytes: &Vec<u8>| {
                bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect()
            };
            let result =
                expected(operation, &all.iter().map(floats).collect::<Vec<_>>(), self.rank);
            Tensor::from_data(TensorData::from(&result[..]), (&x.device(), x.dtype()))
        };
        let results = bucket.into_iter().map(run).collect();
        Box::new(|| results)
    }

    fn exchange(&self, bytes: Vec<u8>) -> Vec<Vec<u8>> {
        self.to.iter().for_each(|other| other.send(bytes.clone()).unwrap());
        self.from.lock().unwrap().iter().map(|other| other.recv().unwrap()).collect()
    }
}

/// What `rank` gets, in FP32, when the ranks give `inputs`.
pub fn expected(operation: Collective, inputs: &[Vec<f32>], rank: usize) -> Vec<f32> {
    let len = inputs[0].len();
    let sum = |index: usize| inputs.iter().map(|input| input[index]).sum();
    match operation {
        Collective::Sum => (0..len).map(sum).collect(),
        Collective::SumPart => {
            (0..len).skip(rank * len / inputs.len()).take(len / inputs.len()).map(sum).collect()
        }
        Collective::Gather => inputs.concat(),
    }
}

type Places = HashMap<usize, Arc<dyn Ranks>>;

/// All the threads of a run, as one of them sees them.
pub struct World<'a> {
    pub all: Arc<dyn Ranks>,
    /// By their members, the groups that some of those have yet to join.
    forming: &'a Mutex<HashMap<Vec<usize>, Places>>,
}

impl World<'_> {
    /// Those that give the same `label`.
    pub fn group(&self, label: usize) -> Arc<dyn Ranks> {
        let labels = self.all.exchange(vec![label as u8]);
        let members: Vec<_> = (0..labels.len()).filter(|&it| labels[it] == [label as u8]).collect();
        let mut forming = self.forming.lock().unwrap();
        let places = forming.entry(members.clone()).or_default();
        if places.is_empty() {
            places.extend(members.iter().copied().zip(group(members.len())));
        }
        places.remove(&self.all.rank()).unwrap()
    }
}

/// Runs `body` on so many ranks, and returns the results by rank.
pub fn on_ranks<T: Send>(size: usize, body: impl Fn(World) -> T + Sync) -> Vec<T> {
    let forming = &Mutex::default();
    thread::scope(|scope| {
        let start = |all| scope.spawn(|| body(World { all, forming }));
        let threads: Vec<_> = group(size).into_iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The same for `body(replicas, shards)` on such a grid.
pub fn on_grid<T: Send>(
    [replicas, shards]: [usize; 2],
    body: impl Fn(Arc<dyn Ranks>, Arc<dyn Ranks>) -> T + Sync,
) -> Vec<T> {
    on_ranks(replicas * shards, |world| {
        body(world.group(world.all.rank() % shards), world.group(world.all.rank() / shards))
    })
}
