//! State as one process would hold it, whichever processes do.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Device, TensorData};
use lowbit_kernels::{Grain, Layout, Ranks};

use super::slot::Slot;
use super::{Lowbit, StateTensor};
use crate::Error;
use crate::parallel::{Parallel, Parked, Shard, Split, assemble, extract};

/// One flat tensor of state as it is saved, which may lie in pieces on several ranks.
#[derive(Clone, Debug)]
pub struct WholeState {
    /// `<parameter path>.<part>`.
    pub name: String,
    own: Parked,
    pieces: Pieces,
    parallel: Arc<Parallel>,
    device: Device,
}

impl WholeState {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.own.dtype()
    }

    /// How many elements it has.
    pub fn num_elements(&self) -> usize {
        self.pieces.bytes[2] / self.dtype().size()
    }

    /// The tensor itself, if this process has all of it.
    pub fn at_hand(&self) -> Option<&StateTensor> {
        let is_undivided = self.pieces.shard.is_none() && self.pieces.split.is_none();
        self.own.at_hand().filter(|_| is_undivided && self.parallel.pipeline.ranks.size() == 1)
    }

    /// A copy on the host. Unless it is [at hand](Self::at_hand), every rank must ask for it.
    pub fn gather(&self) -> TensorData {
        self.gather_for(true).expect("it is wanted here")
    }

    /// The same for one rank to write: only the first of those that divide it holds the whole.
    pub fn gather_on_first(&self) -> Option<TensorData> {
        self.gather_for(false)
    }

    fn gather_for(&self, all: bool) -> Option<TensorData> {
        let Parallel { replicas, tensor_group, pipeline, .. } = &*self.parallel;
        let joined = (!self.own.is_absent()).then(|| self.join(all)).flatten();
        let relays =
            all || pipeline.ranks.size() == 1 || replicas.rank() + tensor_group.rank() == 0;
        relays.then(|| pipeline.relay(joined, all))?
    }

    /// Among the ranks that have the same stages.
    fn join(&self, all: bool) -> Option<TensorData> {
        let Pieces { grain, bytes: [_, of_part, of_whole], shard, split, shape } = &self.pieces;
        let join = |ranks: &dyn Ranks, own: TensorData, runs: &dyn Fn(usize) -> Vec<_>, len| {
            let shape = (all || ranks.rank() == 0).then(|| vec![len / self.dtype().size()]);
            assemble(ranks, &own, runs, *grain, shape)
        };
        let own =
            self.own.clone().into_whole(&self.parallel.replicas, &self.device, &Device::flex());
        let mut data = own.into_data();
        // The ranks that share a model have one place among the replicas, and so all go on or none.
        if let Some((shard, replicas)) = shard {
            let runs = |rank| Vec::from([Shard { rank, ..*shard }.range()]);
            data = join(&**replicas, data, &runs, *of_part)?;
        }
        if let Some((split, group)) = split {
            data = join(&**group, data, &|rank| split.runs(shape, rank, group.size()), *of_whole)?;
        }
        Some(data)
    }
}

/// How a tensor of state is divided.
#[derive(Clone, Debug)]
struct Pieces {
    grain: Grain,
    /// Its size for this replica's shard, for this rank's part of the weight, and for all of that.
    bytes: [usize; 3],
    shard: Option<(Shard, Arc<dyn Ranks>)>,
    split: Option<(Split, Arc<dyn Ranks>)>,
    shape: Vec<usize>,
}

impl Pieces {
    /// This process's piece.
    fn cut(&self, whole: TensorData) -> TensorData {
        let cut = |data: TensorData, runs: &[Range<usize>], len: usize| {
            let (bytes, dtype) = (extract(data.as_bytes(), runs, self.grain, len), data.dtype());
            TensorData::from_bytes_vec(bytes, [len / dtype.size()], dtype)
        };
        let part = self.split.iter().fold(whole, |whole, (split, group)| {
            cut(whole, &split.runs(&self.shape, group.rank(), group.size()), self.bytes[1])
        });
        self.shard.iter().fold(part, |part, (shard, _)| cut(part, &[shard.range()], self.bytes[0]))
    }
}

impl Slot {
    /// For the state's tensor number `index`.
    fn pieces(&self, parallel: &Parallel, index: usize) -> Pieces {
        let bytes = [self.layout.len, self.shape.iter().product(), self.whole_len()].map(|len| {
            let (_, dtype, len) =
                Layout { len, ..self.layout }.tensors().nth(index).expect("it has that");
            len * dtype.size()
        });
        Pieces {
            grain: self.layout.grains().nth(index).expect("it has that"),
            bytes,
            shard: self.own_shard().map(|shard| (shard, parallel.replicas.clone())),
            split: self.split.clone().map(|split| (split, parallel.tensor_group.clone())),
            shape: self.shape.clone(),
        }
    }

    /// This process's state for the parameter at `path`, from the whole tensors that `fetch` is
    /// asked for by name. Those have the blocks of `stored`.
    pub(super) fn restored(
        &self,
        path: &str,
        stored: Layout,
        parallel: &Parallel,
        mut fetch: impl FnMut(&str) -> Option<TensorData>,
    ) -> Result<Vec<Parked>, Error> {
        if parallel.depot.is_absent(self.id) {
            return Ok(self.absent_state());
        }
        let [stored, wanted] =
            [stored, self.layout].map(|it| Layout { len: self.whole_len(), ..it });
        let read = stored.tensors().map(|(part, dtype, len)| {
            let name = format!("{path}.{part}");
            let data = fetch(&name).ok_or_else(|| Error::state(&name, "is missing"))?;
            if data.dtype() != dtype || data.shape().as_slice() != [len] {
                let found = format!("{:?} {:?}", data.dtype(), data.shape().as_slice());
                let problem = format!("is {found}, and should be {dtype:?} [{len}]");
                return Err(Error::state(name, problem));
            }
            Ok(data)
        });
        let park = |index, whole| {
            let own = self.pieces(parallel, index).cut(whole);
            self.park(StateTensor::from_data(own, &self.site(parallel)), parallel)
        };
        if stored == wanted {
            return read.enumerate().map(|(index, data)| Ok(park(index, data?))).collect();
        }
        let refined =
            stored.refine(read.collect::<Result<_, _>>()?, &wanted, &self.next_step(0.0, 1.0));
        Ok(refined.into_iter().enumerate().map(|(index, data)| park(index, data)).collect())
    }
}

impl Lowbit {
    /// Every state tensor as one process would hold it, in the same order on every rank. This is
    /// what [`restore`](Self::restore) takes, on any number of ranks.
    ///
    /// These are handles and not copies: drop them before the next step, or it cannot work in place.
    pub fn whole_state(&self) -> impl Iterator<Item = WholeState> {
        let parallel = Arc::new(self.parallel.clone());
        self.slots.iter().flat_map(move |(path, slot)| {
            let (tensors, parallel) =
                (slot.layout.tensors().zip(slot.state.iter().flatten()), parallel.clone());
            tensors.enumerate().map(move |(index, ((part, ..), own))| WholeState {
                parallel: parallel.clone(),
                device: slot.device.clone(),
                name: format!("{path}.{part}"),
                own: own.clone(),
                pieces: slot.pieces(&self.parallel, index),
            })
        })
    }
}
