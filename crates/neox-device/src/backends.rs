//! What differs with the features of a build. Only [`open`] takes any of a device's memory.

use std::sync::{Mutex, PoisonError};

use burn::tensor::Device;
#[cfg(any(feature = "metal", feature = "vulkan"))]
use burn::tensor::DeviceKind;
#[cfg(any(feature = "metal", feature = "rocm", feature = "vulkan"))]
use burn::tensor::DeviceType;
#[cfg(feature = "cuda")]
use lowbit_kernels::cuda;

use super::DeviceChoice::{self, Auto, Cpu, CubeCpu, Cuda, Metal, Rocm, Vulkan};

/// Whether this build has LLVM in it, which CubeCL compiles kernels with.
pub const HAS_LLVM: bool = cfg!(any(feature = "cuda", feature = "cube-cpu", feature = "rocm"));

/// A vendor's own backend is faster than Vulkan.
pub(super) const GPUS: [DeviceChoice; 4] = [Cuda(0), Rocm(0), Metal, Vulkan];

pub(super) fn is_built_in(choice: DeviceChoice) -> bool {
    match choice {
        Auto | Cpu => true,
        Cuda(_) => cfg!(feature = "cuda"),
        Rocm(_) => cfg!(feature = "rocm"),
        Metal => cfg!(feature = "metal"),
        Vulkan => cfg!(feature = "vulkan"),
        CubeCpu => cfg!(feature = "cube-cpu"),
    }
}

fn not_built_in(choice: DeviceChoice) -> String {
    format!("this build does not have that backend; build with `--features {}`", choice.backend())
}

/// How many devices of its backend can be named, or why none can.
pub(super) fn count(choice: DeviceChoice) -> Result<usize, String> {
    match choice {
        #[cfg(feature = "cuda")]
        Cuda(_) => Ok(cuda::driver()?.cards.len()),
        #[cfg(feature = "rocm")]
        Rocm(_) => match Device::enumerate(DeviceType::Rocm).len() {
            0 => Err("found no AMD GPU with ROCm's runtime".to_owned()),
            count => Ok(count),
        },
        #[cfg(feature = "metal")]
        Metal if Device::enumerate(DeviceType::Metal).is_empty() => {
            Err("found no Metal device".to_owned())
        }
        #[cfg(feature = "vulkan")]
        Vulkan if Device::enumerate(DeviceType::Vulkan).is_empty() => {
            Err("found no device with a Vulkan driver".to_owned())
        }
        _ if is_built_in(choice) => Ok(1),
        _ => Err(not_built_in(choice)),
    }
}

/// The same, without software drivers, which are slower than the host kernels.
pub(super) fn count_gpus(choice: DeviceChoice) -> Result<usize, String> {
    let count = count(choice)?;
    #[cfg(feature = "vulkan")]
    if choice == Vulkan {
        let software = Device::vulkan(DeviceKind::Cpu);
        if Device::enumerate(DeviceType::Vulkan).iter().all(|device| *device == software) {
            return Err("the only Vulkan driver here is a software one".to_owned());
        }
    }
    Ok(count)
}

static OPENED: Mutex<Vec<Device>> = Mutex::new(Vec::new());

/// Waits until the threads of all devices have nothing left to launch. A driver may crash if the
/// process ends while one of those is in it.
pub fn finish_launches() {
    for device in OPENED.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
        // Any failure was in work whose result nobody has asked for.
        let _ = device.flush();
    }
}

/// `choice` must be one of those that [`count`] has counted.
pub(super) fn open(choice: DeviceChoice) -> Result<Device, String> {
    let device = match choice {
        Cpu => Device::flex(),
        #[cfg(feature = "cuda")]
        Cuda(index) => cuda::driver()?.cards[index].open().map(|()| Device::cuda(index))?,
        #[cfg(feature = "rocm")]
        Rocm(index) => Device::rocm(index),
        #[cfg(feature = "metal")]
        Metal => Device::metal(DeviceKind::DefaultDevice),
        #[cfg(feature = "vulkan")]
        Vulkan => Device::vulkan(DeviceKind::DefaultDevice),
        #[cfg(feature = "cube-cpu")]
        CubeCpu => Device::cpu(),
        _ => return Err(not_built_in(choice)),
    };
    OPENED.lock().unwrap_or_else(PoisonError::into_inner).push(device.clone());
    Ok(device)
}

/// A launcher may show each rank its own card as `cuda:0`, so an index does not tell them apart.
pub(super) fn identity(choice: DeviceChoice) -> Vec<u8> {
    match choice {
        #[cfg(feature = "cuda")]
        Cuda(index) => cuda::driver().map(|it| it.cards[index].uuid.to_vec()).unwrap_or_default(),
        _ => choice.to_string().into_bytes(),
    }
}

/// NVIDIA's driver and libraries by name, each with what was found or else what to install.
pub(super) fn libraries() -> Vec<(&'static str, Result<String, String>)> {
    #[cfg(feature = "cuda")]
    if let Ok(driver) = cuda::driver() {
        let files =
            cuda::libraries().map(|(name, file)| (name, file.map(Into::into).map_err(Into::into)));
        let driver = ("driver", Ok(format!("for CUDA {}", driver.release())));
        return [driver].into_iter().chain(files).collect();
    }
    Vec::new()
}

/// What to install, if `choice` would multiply with cuBLAS and cannot.
pub(super) fn lacks_cublas(choice: DeviceChoice) -> Option<&'static str> {
    match choice {
        #[cfg(feature = "cuda")]
        Cuda(_) => cuda::cublas_file().err(),
        _ => None,
    }
}

/// Its model, as its driver names it.
pub(super) fn model(choice: DeviceChoice, device: &Device) -> String {
    #[cfg(feature = "cuda")]
    if let (Cuda(index), Ok(driver)) = (choice, cuda::driver()) {
        let card = &driver.cards[index];
        return format!("{}, sm_{}", card.name, card.capability);
    }
    if let Some(name) = lowbit_kernels::device_name(device).filter(|_| !choice.uses_host_memory()) {
        return name;
    }
    let mut system = sysinfo::System::new();
    system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
    let brand = system.cpus().first().map_or("", |cpu| cpu.brand());
    format!("{}, {} threads", brand.trim(), rayon::current_num_threads())
}
