//! NCCL. Its ranks, be they threads or processes, pass their bytes through the files of a folder.

use std::cell::RefCell;
use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::{Out, Status, call};
use crate::Outcome;
use crate::device::{Device, Handle};
use crate::number::Float;
use crate::plant::{COLLECTIVES_BEFORE_HANG, HANG, PLANT, Plant};

/// The other ranks may have many kernels to compile first.
const PATIENCE: Duration = Duration::from_secs(600);
const SUM: u32 = 0;

/// The folder's path.
#[repr(C)]
struct UniqueId([u8; 128]);

struct Communicator {
    folder: PathBuf,
    rank: usize,
    size: usize,
    context: Handle,
    exchanges: AtomicU64,
}

impl Communicator {
    /// Every rank's `bytes`. All must have come for the same `purpose`.
    fn exchange(&self, purpose: &str, bytes: &[u8]) -> Outcome<Vec<Vec<u8>>> {
        let (turn, started) = (self.exchanges.fetch_add(1, Ordering::Relaxed), Instant::now());
        let file = |turn: u64, rank: usize| self.folder.join(format!("{turn}-{rank}"));
        let (own, heading) = (file(turn, self.rank), format!("{purpose}\n").into_bytes());
        let draft = own.with_extension("draft");
        let posted = fs::write(&draft, [&heading, bytes].concat()).and(fs::rename(&draft, own));
        posted.map_err(|error| error.to_string())?;
        let receive = |rank| loop {
            if let Ok(message) = fs::read(file(turn, rank)) {
                let bytes = message.strip_prefix(&heading[..]).map(<[u8]>::to_vec);
                return bytes
                    .ok_or(format!("rank {rank} has come for something else than {purpose}"));
            }
            require!(started.elapsed() < PATIENCE, "rank {rank} has not come for {purpose}");
            thread::sleep(Duration::from_millis(1));
        };
        let all = (0..self.size).map(receive).collect::<Outcome<_>>()?;
        // Every rank has come this far, so each has read the last turn's.
        if turn > 0 {
            fs::remove_file(file(turn - 1, self.rank)).map_err(|error| error.to_string())?;
        }
        Ok(all)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    AllReduce,
    ReduceScatter,
    AllGather,
}

struct Collective {
    kind: Kind,
    send: u64,
    receive: u64,
    count: usize,
    code: u32,
    op: u32,
    communicator: &'static Communicator,
    stream: Handle,
}

thread_local! {
    /// How deep this thread is in groups, and the calls that start when it leaves the last.
    static GROUP: RefCell<(usize, Vec<Collective>)> = RefCell::default();
}

impl Collective {
    fn queue(self) -> Status {
        ncclGroupStart();
        GROUP.with_borrow_mut(|(_, calls)| calls.push(self));
        ncclGroupEnd()
    }

    fn run(&self) -> Outcome {
        let Self { kind, send, receive, count, code, op, communicator, stream } = *self;
        let float = match code {
            6 => Float::F16,
            7 => Float::F32,
            9 => Float::Bf16,
            _ => return Err(format!("data type {code} is not simulated")),
        };
        require!(op == SUM, "only sums are simulated");
        let (part, Communicator { rank, size, .. }) = (count * float.size(), communicator);
        let own = (rank * part) as u64;
        let (sent, received, is_in_place) = match kind {
            Kind::AllReduce => (part, part, send == receive),
            Kind::ReduceScatter => (part * size, part, receive == send + own),
            Kind::AllGather => (part, part * size, send == receive + own),
        };
        let is_apart = send + sent as u64 <= receive || receive + received as u64 <= send;
        require!(is_apart || is_in_place, "the buffers of {kind:?} overlap, and not as in place");
        require!((send | receive) % float.size() as u64 == 0, "a buffer is misaligned");

        let (mut device, name) = (communicator.context.owner()?, format!("{kind:?}"));
        device.counts.collectives += 1;
        if *PLANT == Some(Plant::HungCard) && device.counts.collectives > COLLECTIVES_BEFORE_HANG {
            HANG.get_or_init(|| device.events_made + usize::from(rank + 1 < *size));
            return device.run(stream, &name, |it| it.memory.write(receive, &vec![0; received]));
        }
        device.run(stream, &name, |Device { memory, .. }| {
            let purpose = format!("{name} of {count} {float:?}");
            let all = communicator.exchange(&purpose, memory.read(send, sent)?)?;
            // Each partial sum travels in the tensor's own type.
            let add = |sum: Vec<u8>, term: Vec<u8>| {
                float.encode(float.decode(&sum).zip(float.decode(&term)).map(|(a, b)| a + b))
            };
            let result = match kind {
                Kind::AllGather => all.concat(),
                _ => all.into_iter().reduce(add).unwrap_or_default(),
            };
            let start = if kind == Kind::ReduceScatter { own as usize } else { 0 };
            memory.write(receive, &result[start..][..received])
        })
    }
}

/// No call here returns another status.
#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_: Status) -> *const c_char {
    c"no error".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> Status {
    call("ncclGetUniqueId", || {
        let folder = tempfile::tempdir().map_err(|error| error.to_string())?.keep();
        let path = folder.as_os_str().as_bytes();
        require!(path.len() < size_of::<UniqueId>(), "the path of TMPDIR is too long");
        id.write(UniqueId([0; _])).0[..path.len()].copy_from_slice(path);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(
    made: Out<&'static Communicator>,
    size: i32,
    id: UniqueId,
    rank: i32,
) -> Status {
    call("ncclCommInitRank", || {
        require!((0..size).contains(&rank), "there is no rank {rank} of {size}");
        let path = CStr::from_bytes_until_nul(&id.0).map_err(|_| "that is no identifier")?;
        let context = Device::current()?.handle(0);
        let ordinal = vec![context.owner()?.ordinal as u8];
        let communicator = Communicator {
            folder: OsStr::from_bytes(path.to_bytes()).into(),
            rank: rank as usize,
            size: size as usize,
            context,
            exchanges: AtomicU64::new(0),
        };
        let ordinals = communicator.exchange(&format!("a group of {size}"), &ordinal)?;
        let sharers = ordinals.iter().filter(|&other| *other == ordinal).count();
        require!(sharers == 1, "{sharers} ranks have one device, which may hang");
        Ok(made.write(Box::leak(Box::new(communicator))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    GROUP.with_borrow_mut(|(depth, _)| *depth += 1);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Status {
    call("NCCL", || {
        GROUP.with_borrow_mut(|(depth, calls)| {
            *depth = depth.checked_sub(1).ok_or("no group has started")?;
            let ready = if *depth == 0 { std::mem::take(calls) } else { Vec::new() };
            ready.iter().try_for_each(Collective::run)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    send: u64,
    receive: u64,
    count: usize,
    code: u32,
    op: u32,
    communicator: &'static Communicator,
    stream: Handle,
) -> Status {
    let kind = Kind::AllReduce;
    Collective { kind, send, receive, count, code, op, communicator, stream }.queue()
}

#[unsafe(no_mangle)]
extern "C" fn ncclReduceScatter(
    send: u64,
    receive: u64,
    count: usize,
    code: u32,
    op: u32,
    communicator: &'static Communicator,
    stream: Handle,
) -> Status {
    let kind = Kind::ReduceScatter;
    Collective { kind, send, receive, count, code, op, communicator, stream }.queue()
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(
    send: u64,
    receive: u64,
    count: usize,
    code: u32,
    communicator: &'static Communicator,
    stream: Handle,
) -> Status {
    let (kind, op) = (Kind::AllGather, SUM);
    Collective { kind, send, receive, count, code, op, communicator, stream }.queue()
}
