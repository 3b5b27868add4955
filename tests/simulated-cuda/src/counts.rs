//! What a device was asked to do. None of it says how long a card would take.

use std::collections::BTreeMap;

use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Counts {
    /// By the kernel's name. One that a graph replays counts once, as the host has asked for it once.
    pub launches: BTreeMap<String, u64>,
    /// Calls of cuBLASLt.
    pub products: u64,
    /// Launches of graphs.
    pub replays: u64,
    /// Calls of NCCL.
    pub collectives: u64,
    /// Those of kernels, once for each warp.
    pub instructions: u64,
    pub bytes_to_device: u64,
    pub bytes_to_host: u64,
    /// Of device memory, read and written, by the name of the kernel or the call. A byte counts once for
    /// each launch that reads it, and once for each that writes it.
    pub bytes_moved: BTreeMap<String, u64>,
    /// Times that the host waited for work which it did not know to be done.
    pub host_waits: u64,
    /// Times that one stream was made to wait for another.
    pub stream_waits: u64,
}
