//! A tensor between its uses: whole or in shards, and on the device, on the host or in a file.

use std::sync::Arc;

use burn::tensor::{DType, Device};
use lowbit_kernels::{Collective, Flat, Ranks};

use super::scratch::Stored;
use super::{Place, Shard};

#[derive(Clone, Debug)]
pub(crate) struct Parked {
    dtype: DType,
    /// Set if the other replicas have the rest.
    shard: Option<Shard>,
    piece: Piece,
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "most are held")]
enum Piece {
    Held(Flat),
    Stored(Arc<Stored>),
    /// Another stage of the pipeline has it.
    Absent,
}

impl Parked {
    /// Keeps any `shard` of a tensor in `place`, given all of it or only that shard.
    pub fn new(tensor: Flat, shard: Option<Shard>, place: &Place, device: &Device) -> Self {
        let own = match shard.filter(|shard| shard.total == tensor.num_elements()) {
            Some(shard) => tensor.cut(shard.range(), shard.len()),
            None => tensor,
        };
        let dtype = own.dtype();
        let piece = match place {
            Place::Device => Piece::Held(own.moved_to(device)),
            Place::Host => Piece::Held(own.moved_to(&Device::flex())),
            Place::File(scratch) => Piece::Stored(Arc::new(scratch.store(own))),
        };
        Self { dtype, shard, piece }
    }

    pub fn absent(dtype: DType) -> Self {
        Self { dtype, shard: None, piece: Piece::Absent }
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.piece, Piece::Absent)
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The tensor, if all of it is in this process's memory.
    pub fn at_hand(&self) -> Option<&Flat> {
        match &self.piece {
            Piece::Held(tensor) if self.shard.is_none() => Some(tensor),
            _ => None,
        }
    }

    pub fn bytes_on(&self, device: &Device) -> usize {
        match &self.piece {
            Piece::Held(own) if own.device() == *device => own.num_elements() * self.dtype.size(),
            _ => 0,
        }
    }

    /// What this process has of it, in memory.
    pub fn into_own(self) -> Flat {
        match self.piece {
            Piece::Held(own) => own,
            Piece::Stored(stored) => stored.read(),
            Piece::Absent => panic!("another stage of the pipeline has this tensor"),
        }
    }

    /// All of it at `site`. Shards meet on `device`, where the `replicas` exchange their tensors.
    pub fn into_whole(self, replicas: &Arc<dyn Ranks>, device: &Device, site: &Device) -> Flat {
        let whole = match self.shard {
            Some(_) => Self::start(vec![(self, device.clone())], replicas)().remove(0),
            None => self.into_own(),
        };
        whole.moved_to(site)
    }

    /// Starts to bring all of each tensor to its device. Where they are in a file, that is read meanwhile;
    /// elsewhere they are gathered meanwhile.
    pub fn start(
        tensors: Vec<(Self, Device)>,
        replicas: &Arc<dyn Ranks>,
    ) -> Box<dyn FnOnce() -> Vec<Flat>> {
        let is_stored = tensors.iter().any(|(it, _)| matches!(it.piece, Piece::Stored(_)));
        let read = |(parked, device): (Self, Device)| {
            let shard = parked.shard;
            let own: Box<dyn FnOnce() -> Flat> = match parked.piece {
                Piece::Stored(stored) => Box::new(stored.read_ahead()),
                _ => Box::new(|| parked.into_own()),
            };
            move || (own().moved_to(&device), shard)
        };
        let (reads, replicas) = (Vec::from_iter(tensors.into_iter().map(read)), replicas.clone());
        let start = move || gather(reads.into_iter().map(|read| read()).collect(), &*replicas);
        if is_stored { Box::new(|| start()()) } else { Box::new(start()) }
    }
}

/// Codes travel as the floats that have their bits.
fn gather(
    pieces: Vec<(Flat, Option<Shard>)>,
    replicas: &dyn Ranks,
) -> impl FnOnce() -> Vec<Flat> + use<> {
    let (mut bucket, mut outcomes) = (Vec::new(), Vec::new());
    for (own, shard) in pieces {
        let Some(shard) = shard else {
            outcomes.push(Ok(own));
            continue;
        };
        let (len, dtype) = (own.num_elements(), own.dtype());
        let padded = if len < shard.each { own.cut(0..len, shard.each) } else { own };
        let floats = if dtype.is_float() { padded } else { padded.reinterpreted(DType::F32) };
        let shape = [floats.num_elements()];
        bucket.push(floats.into_values(shape));
        outcomes.push(Err((dtype, shard.total)));
    }
    let pending = (!bucket.is_empty()).then(|| replicas.start(Collective::Gather, bucket));
    move || {
        let mut gathered = pending.into_iter().flat_map(|pending| pending());
        let mut arrive = |(dtype, len)| {
            Flat::from(gathered.next().expect("each was sent")).reinterpreted(dtype).view(0..len)
        };
        outcomes.into_iter().map(|whole| whole.unwrap_or_else(&mut arrive)).collect()
    }
}
