//! Collectives between NVIDIA GPUs. CubeCL's own reach only the devices of one process.
//!
//! A group has a stream of its own. That waits for CubeCL's when a bucket starts, and CubeCL's
//! waits for it when the results are asked for, so the host waits for neither.

use std::cell::RefCell;
use std::collections::HashMap;
use std::convert::identity;
use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Sender;

use burn::tensor::{DType, Device, Tensor};
use cubecl::server::ServerError;
use cudarc::driver::result::{ctx, event, stream};
use cudarc::driver::sys::{CUevent, CUevent_flags, CUevent_wait_flags, CUstream};

use super::waiting::{Span, Wait, watcher};
use super::{Collective, Pending, Ranks};
use crate::autodiff::raw;
use crate::convert;
use crate::cube::{CubeTensor, client_of, dense, empty, len};
use crate::cuda::card_of;
use crate::cuda::nccl::{Communicator, DataType, Reduction, UniqueId, library};
use crate::cuda::queue::{Held, Turn, enqueue, hand_over};
use crate::fusion::{self, Fused};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;
/// With its own stream, and the way to the thread that watches that.
type Group = (Communicator, CUstream, Sender<Span>);

thread_local! {
    /// Each device has a thread of its own. A group lives as long as its context: to the end.
    static GROUPS: RefCell<HashMap<u64, Group>> = RefCell::default();
    /// The buckets under way: the event that follows each, and its memory.
    static FLIGHTS: RefCell<HashMap<u64, (CUevent, Held)>> = RefCell::default();
}

fn new_key() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

#[derive(Debug)]
pub struct Nccl {
    host: Arc<dyn Ranks>,
    group: u64,
    in_fp32: bool,
}

impl Nccl {
    pub fn join(host: Arc<dyn Ranks>, device: &Device, in_fp32: bool) -> Result<Self, String> {
        let found = card_of(device).ok_or("its device is no NVIDIA GPU");
        let found = found.and_then(|card| Ok((card, library()?)));
        let (card, nccl) = agree(&*host, found.map_err(str::to_owned))?;
        // NCCL forbids that, and may hang rather than say so.
        let cards = host.exchange(card.uuid.to_vec());
        if let Some(rank) = (1..cards.len()).find(|&rank| cards[..rank].contains(&cards[rank])) {
            return Err(format!("rank {rank} shares its card with another"));
        }
        let client = client_of(device).expect("a card is CubeCL's");

        let mut id = UniqueId { internal: [0; _] };
        // SAFETY: this writes one identifier.
        let status = if host.rank() == 0 { unsafe { (nccl.new_id)(&raw mut id) } } else { 0 };
        agree(&*host, nccl.check(status))?;
        let first = &host.exchange(bytemuck::cast_slice(&id.internal).to_vec())[0];
        id.internal = bytemuck::pod_read_unaligned(first);

        let (group, rank, size) = (new_key(), host.rank() as i32, host.size() as i32);
        let open = move || -> Outcome {
            let (mut communicator, watcher, _wait) =
                (std::ptr::null_mut(), watcher()?, Wait::begin());
            // SAFETY: this writes one pointer. The device's context is current on its own thread.
            nccl.check(unsafe { (nccl.join)(&raw mut communicator, size, id, rank) })?;
            // Ahead of the kernels that fill the GPU, or a bucket would wait for all of them.
            let side = stream::create_with_priority(stream::StreamKind::NonBlocking, -1)?;
            GROUPS.with_borrow_mut(|groups| groups.insert(group, (communicator, side, watcher)));
            Ok(())
        };
        let opened = client.exclusive(move || open().map_err(|error| error.to_string()));
        agree(&*host, opened.unwrap_or_else(|error| Err(error.to_string())))?;
        Ok(Self { host, group, in_fp32 })
    }
}

/// Fails on every rank if `outcome` has on any.
fn agree<T>(ranks: &dyn Ranks, outcome: Result<T, String>) -> Result<T, String> {
    let own = outcome.as_ref().err().cloned().unwrap_or_default();
    match ranks.exchange(own.into()).iter().enumerate().find(|(_, why)| !why.is_empty()) {
        Some((rank, why)) => Err(format!("on rank {rank}, {}", String::from_utf8_lossy(why))),
        None => outcome,
    }
}

impl Ranks for Nccl {
    fn rank(&self) -> usize {
        self.host.rank()
    }

    fn size(&self) -> usize {
        self.host.size()
    }

    fn start(&self, operation: Collective, bucket: Vec<Tensor<1>>) -> Pending {
        let types: Vec<_> = bucket.iter().map(Tensor::dtype).collect();
        let widens = self.in_fp32 && operation != Collective::Gather;
        let bucket = bucket.into_iter().map(|x| if widens { convert(x, DType::F32) } else { x });
        let (group, key, size) = (self.group, new_key(), self.size());
        let output_len = move |len| operation.output_len(len, size);
        let outputs = in_order("nccl_start", bucket.collect(), output_len, move |inputs| {
            let inputs: Vec<_> = inputs.into_iter().map(dense).collect();
            let outputs: Vec<_> =
                inputs.iter().map(|x| empty(x, [output_len(len(x))], x.dtype)).collect();
            let pairs: Vec<_> = inputs.into_iter().zip(outputs.clone()).collect();
            enqueue(&outputs[0], move |turn| {
                launch(turn, group, key, operation, &pairs).map_err(failure)
            });
            // A rank that only sends may next wait on the host for the very rank that waits for this.
            hand_over(&outputs[0]);
            outputs
        });
        let mut flight = Flight { key, outputs };
        Box::new(move || {
            flight.land().into_iter().zip(types).map(|(x, it)| convert(x, it)).collect()
        })
    }

    fn exchange(&self, bytes: Vec<u8>) -> Vec<Vec<u8>> {
        self.host.exchange(bytes)
    }
}

/// Tensors that NCCL may still be writing.
struct Flight {
    key: u64,
    outputs: Vec<Tensor<1>>,
}

impl Flight {
    fn land(&mut self) -> Vec<Tensor<1>> {
        let key = self.key;
        in_order("nccl_wait", std::mem::take(&mut self.outputs), identity, move |outputs| {
            enqueue(&outputs[0], move |turn| wait(turn, key).map_err(failure));
            outputs
        })
    }
}

/// A bucket that nobody waits for must still give its memory back.
impl Drop for Flight {
    fn drop(&mut self) {
        self.land();
    }
}

/// Queues `work`, which makes a tensor for each of `tensors`, in the order of the calls.
fn in_order(
    name: &'static str,
    tensors: Vec<Tensor<1>>,
    output_len: impl Fn(usize) -> usize,
    work: impl Fn(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + Sync + 'static,
) -> Vec<Tensor<1>> {
    if tensors.is_empty() {
        return Vec::new();
    }
    let outputs = tensors.iter().map(|x| ([output_len(x.dims()[0])].into(), x.dtype())).collect();
    let results = fusion::register(name, tensors.into_iter().map(raw).collect(), outputs, work);
    // Fusion may reorder what shares no tensor, and each rank in its own way. This drains its
    // queue, and does not wait for the GPU.
    results[0].client.sync(|| ());
    results.into_iter().map(Tensor::from_primitive::<Fused>).collect()
}

fn failure(error: Box<dyn Error>) -> ServerError {
    let reason = format!("a collective failed: {error}");
    ServerError::Generic { reason, backtrace: Default::default() }
}

/// An event that follows all the work in `stream` so far.
///
/// # Safety
/// `stream` must be one of the current context.
unsafe fn mark(stream: CUstream) -> Outcome<CUevent> {
    let mark = event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
    // SAFETY: the event is new, and the caller vouches for the stream.
    unsafe { event::record(mark, stream) }?;
    Ok(mark)
}

/// Has all later work in `stream` wait for `mark`, which is used up.
///
/// # Safety
/// Both must be of the current context.
unsafe fn follow(stream: CUstream, mark: CUevent) -> Outcome {
    // SAFETY: the driver keeps a destroyed event until the wait is over.
    unsafe {
        stream::wait_event(stream, mark, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT)?;
        Ok(event::destroy(mark)?)
    }
}

fn launch(
    turn: &mut Turn,
    group: u64,
    key: u64,
    operation: Collective,
    pairs: &[(CubeTensor, CubeTensor)],
) -> Outcome {
    let (communicator, side, watcher) = GROUPS.with_borrow(|groups| groups[&group].clone());
    let mut address = |tensor: &CubeTensor| turn.address(tensor.handle.clone().binding());
    let mut calls = Vec::new();
    for (input, output) in pairs {
        let dtype = match input.dtype {
            DType::F16 => DataType::ncclFloat16,
            DType::BF16 => DataType::ncclBfloat16,
            DType::F32 => DataType::ncclFloat32,
            other => return Err(format!("it takes no {other:?}").into()),
        };
        calls.push((address(input)?, address(output)?, len(input).min(len(output)), dtype));
    }
    let (nccl, own, sum) = (library()?, turn.stream()?, Reduction::ncclSum);
    // SAFETY: `Turn::address` has made the context current. Each call counts the shorter of its
    // two dense buffers, as NCCL asks, and they are held until CubeCL's stream has waited for it.
    let done = unsafe {
        follow(side, mark(own)?)?;
        // The calls themselves wait for the others, while NCCL connects them or its queue is full.
        let (before, _wait) = (mark(side)?, Wait::begin());
        nccl.check((nccl.group_start)())?;
        let queued = calls.into_iter().try_for_each(|(from, to, count, dtype)| {
            nccl.check(match operation {
                Collective::Sum => {
                    (nccl.all_reduce)(from, to, count, dtype, sum, communicator, side)
                }
                Collective::SumPart => {
                    (nccl.reduce_scatter)(from, to, count, dtype, sum, communicator, side)
                }
                Collective::Gather => (nccl.all_gather)(from, to, count, dtype, communicator, side),
            })
        });
        nccl.check((nccl.group_end)()).and(queued)?;
        let context = ctx::get_current()?.ok_or("the device has no context")?;
        watcher.send(Span { context, ends: [before, mark(side)?] })?;
        mark(side)?
    };
    FLIGHTS.with_borrow_mut(|flights| flights.insert(key, (done, turn.keep())));
    Ok(())
}

fn wait(turn: &mut Turn, key: u64) -> Outcome {
    let flight = FLIGHTS.with_borrow_mut(|flights| flights.remove(&key));
    let (done, _memory) = flight.ok_or("it could not start")?;
    // SAFETY: `launch` made the event on this thread, whose context stays current.
    unsafe { follow(turn.stream()?, done) }
}
