//! Puts a CUDA library's work into CubeCL's own queue and stream, as if it were one of its kernels.

use burn::backend::DeviceHandle;
use cubecl::cuda::CudaRuntime;
use cubecl_core::environment::stream::StreamId;
use cubecl_server::runtime::Runtime;
use cubecl_server::server::{BufferBinding, Handle, Server, ServerError, ServerStorage};
use cubecl_server::storage::{ComputeStorage, ManagedResource};
use cubecl_server::stream::{WriteScoped, failed_writing};
use cudarc::driver::sys::CUstream;

use crate::cube::CubeTensor;

type CudaServer = <CudaRuntime as Runtime>::Server;
type Resource = <<CudaServer as ServerStorage>::Storage as ComputeStorage>::Resource;
/// While a resource is held, its memory neither moves nor is reused.
pub type Held = Vec<ManagedResource<Resource>>;

/// The device's thread, when all that was launched earlier is in the stream.
pub struct Turn<'a> {
    server: &'a mut CudaServer,
    output: &'a BufferBinding,
    held: Held,
}

impl Turn<'_> {
    /// Where `buffer` lies, for work that joins the stream in this turn. This also makes the
    /// device's context current, and the stream wait for the buffer's own.
    pub fn address(&mut self, buffer: BufferBinding) -> Result<u64, ServerError> {
        // CubeCL tells a graph that it is recording only of the pages that its own kernels touch.
        if let Some(recording) = self.server.capturing(StreamId::current()) {
            recording.touch(buffer.stream, buffer.memory.descriptor().location());
        }
        let held = self.server.get_resource(buffer, StreamId::current())?;
        let address = held.resource().ptr;
        self.held.push(held);
        Ok(address)
    }

    /// The address of memory that goes back to the pool after this turn's work.
    pub fn scratch(&mut self, bytes: u64) -> Result<u64, ServerError> {
        let handle = Handle::new(self.output.service, StreamId::current(), bytes);
        self.server.initialize_memory(handle.memory.clone(), bytes, StreamId::current())?;
        self.address(handle.binding())
    }

    /// Takes the buffers so far out of this turn, for work on another stream that outlasts it.
    pub fn keep(&mut self) -> Held {
        std::mem::take(&mut self.held)
    }

    pub fn stream(&mut self) -> Result<CUstream, ServerError> {
        Ok(self.server.write_streams().resolve(StreamId::current(), [].iter())?.current().sys)
    }
}

/// Queues `work`, which writes `output`, and does not wait for it. As with a kernel, an error
/// passes to all that is computed from `output`, and shows when any of that is read.
pub fn enqueue(
    output: &CubeTensor,
    work: impl FnOnce(&mut Turn) -> Result<(), ServerError> + Send + 'static,
) {
    let output = output.handle.clone().binding();
    DeviceHandle::<CudaServer>::new(output.service.device).submit(move |server| {
        let outcome = work(&mut Turn { server, output: &output, held: Vec::new() });
        if let Err(error) = outcome {
            failed_writing(server, StreamId::current(), vec![output], error);
        }
    });
}

/// Hands the thread of the device that holds `neighbour` what is queued, which would wait for a full batch.
pub fn hand_over(neighbour: &CubeTensor) {
    DeviceHandle::<CudaServer>::new(neighbour.handle.clone().binding().service.device)
        .flush_queue();
}

/// Waits for the thread of the device that holds `neighbour` to answer. It does not wait for the device.
pub fn ask<T: Send>(
    neighbour: &CubeTensor,
    question: impl FnOnce(&mut Turn) -> Result<T, ServerError> + Send,
) -> Option<T> {
    let output = neighbour.handle.clone().binding();
    let device = DeviceHandle::<CudaServer>::new(output.service.device);
    let turn = |server: &mut _| question(&mut Turn { server, output: &output, held: Vec::new() });
    device.submit_blocking(turn).ok()?.ok()
}
