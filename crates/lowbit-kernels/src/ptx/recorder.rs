//! A CubeCL server that describes itself as an NVIDIA card, holds no memory, and hands over the
//! kernels that it is asked to run.

use std::sync::{Arc, Mutex, PoisonError};

use cubecl::CubeKernel;
use cubecl::bytes::Bytes;
use cubecl::cuda::CudaRuntime;
use cubecl::future::{DynFut, block_on};
use cubecl::ir::features::Plane;
use cubecl::ir::{
    DeviceIdentity, DeviceProperties, HardwareProperties, MemoryDeviceProperties, PhysicalDevice,
    VectorSize,
};
use cubecl::prelude::Client;
use cubecl::profile::{ProfileDuration, TimingMethod};
use cubecl_core::device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_core::environment::stream::StreamId;
use cubecl_server::allocator::PitchedMemoryLayoutPolicy;
use cubecl_server::dry_run::LaunchMode;
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::{
    ManagedMemoryHandle, MemoryAllocationMode, StreamMemoryReport,
};
use cubecl_server::runtime::Runtime;
use cubecl_server::server::{
    BufferBinding, CopyDescriptor, CubeCount, KernelArguments, ProfileError, ProfilingToken,
    Server, ServerCommunication, ServerError, ServerStorage, ServerUtilities,
};
use cubecl_server::storage::{BytesResource, BytesStorage, ManagedResource};

const ALIGNMENT: usize = 512;

type Outcome<T = ()> = Result<T, ServerError>;

static LAUNCHED: Mutex<Vec<Box<dyn CubeKernel>>> = Mutex::new(Vec::new());

/// All tests share one recorder, since each server has a thread that polls for work.
pub fn client() -> Client {
    Client::load::<Recorder>(DeviceId::new(u16::MAX, 0))
}

/// The kernels that `work` launches on [`client`].
pub fn record(work: impl FnOnce()) -> Vec<Box<dyn CubeKernel>> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let take = || {
        block_on(client().sync()).unwrap();
        std::mem::take(&mut *LAUNCHED.lock().unwrap())
    };
    // A test that panicked may have left some.
    take();
    work();
    take()
}

#[derive(Debug)]
struct Recorder {
    utilities: Arc<ServerUtilities>,
}

/// What CubeCL's CUDA runtime reports of every card from Turing on, less the tensor cores.
fn properties() -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: 32,
        plane_size_max: 32,
        max_bindings: 1024,
        max_shared_memory_size: 64 << 10,
        max_cube_count: (i32::MAX as u32, 65535, 65535),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: Some(40),
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: VectorSize::MAX,
        cube_mma_reserved_shared_memory: 0,
    };
    let identity = DeviceIdentity {
        name: "recorder".into(),
        fingerprint: "ptx_sm".into(),
        physical: Some(PhysicalDevice::default()),
    };
    let memory = MemoryDeviceProperties::new(1 << 40, ALIGNMENT as u64);
    let mut properties =
        DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::Device, identity);
    cubecl_cpp::register_supported_types(&mut properties);
    let features = &mut properties.features;
    features.plane = Plane::Ops | Plane::Sync | Plane::NonUniformControlFlow;
    features.memory_reinterpret = true;
    features.alignment = true;
    features.device_memory_scope = true;
    properties
}

impl Server for Recorder {
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        _: CubeCount,
        _: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        LAUNCHED.lock().unwrap().push(kernel);
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(&mut self, _: ManagedMemoryHandle, _: u64, _: StreamId) -> Outcome {
        Ok(())
    }

    fn read(&mut self, _: Vec<CopyDescriptor>, _: StreamId) -> DynFut<Outcome<Vec<Bytes>>> {
        panic!("a recorder holds no data")
    }

    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {}

    fn sync(&mut self, _: Vec<BufferBinding>, _: StreamId) -> DynFut<Outcome> {
        Box::pin(async { Ok(()) })
    }

    fn check(&mut self, _: Vec<BufferBinding>, _: StreamId) -> Outcome {
        Ok(())
    }

    fn flush(&mut self, _: StreamId) -> Outcome {
        Ok(())
    }

    fn memory_report(&mut self, _: StreamId) -> Option<StreamMemoryReport> {
        None
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Outcome {
        Ok(())
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}

    fn start_profile(&mut self, _: StreamId) -> Outcome<ProfilingToken> {
        panic!("a recorder runs nothing")
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        panic!("a recorder runs nothing")
    }
}

impl ServerStorage for Recorder {
    type Storage = BytesStorage;

    fn get_resource(
        &mut self,
        _: BufferBinding,
        _: StreamId,
    ) -> Outcome<ManagedResource<BytesResource>> {
        panic!("a recorder holds no data")
    }
}

impl ServerCommunication for Recorder {}

impl DeviceService for Recorder {
    fn init(id: DeviceId) -> Self {
        let (utilities, _) = ServerUtilities::init(
            ServiceId::of::<Self>(id),
            "cuda",
            properties(),
            CudaRuntime::target_properties(),
            Arc::default(),
            PitchedMemoryLayoutPolicy::new(ALIGNMENT),
        );
        Self { utilities: Arc::new(utilities) }
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}
