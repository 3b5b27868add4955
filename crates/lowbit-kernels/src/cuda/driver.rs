//! Asks the driver before CubeCL does, which panics at whatever is amiss.

use std::sync::LazyLock;

use cudarc::driver::result::{device, primary_ctx};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
};
use cudarc::driver::{DriverError, result, sys};

/// CUDA 12.0, whose bindings we build with.
const OLDEST: u32 = 12000;
const INSTALL: &str = "install NVIDIA's driver, version 525 or later";

/// A driver that has started, and has at least one card.
#[derive(Debug)]
pub struct Driver {
    /// The newest CUDA that it runs: 12080 is 12.8.
    pub version: u32,
    /// In the order of `Device::cuda`.
    pub cards: Vec<Card>,
}

/// An NVIDIA GPU, or a MIG slice of one.
#[derive(Debug)]
pub struct Card {
    /// Its model.
    pub name: String,
    /// The compute capability: 80 is sm_80.
    pub capability: u32,
    /// The same in every process, whichever cards that may see.
    pub uuid: [u8; 16],
    handle: sys::CUdevice,
}

impl Driver {
    /// The newest CUDA that it runs, such as `12.8`.
    pub fn release(&self) -> String {
        release(self.version)
    }
}

pub(super) fn release(version: u32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

impl Card {
    fn new(ordinal: i32) -> Result<Self, DriverError> {
        let (handle, mut uuid) = (device::get(ordinal)?, sys::CUuuid { bytes: [0; 16] });
        // SAFETY: the handle is the driver's own, and the first call writes one UUID.
        let capability = unsafe {
            sys::cuDeviceGetUuid_v2(&raw mut uuid, handle).result()?;
            10 * device::get_attribute(handle, MAJOR)? + device::get_attribute(handle, MINOR)?
        };
        let (name, uuid) = (device::get_name(handle)?, bytemuck::cast(uuid.bytes));
        Ok(Self { name, capability: capability as u32, uuid, handle })
    }

    /// Makes the context that CubeCL will use, to the end of the process.
    ///
    /// # Errors
    /// If the card is full, or another process has it to itself.
    pub fn open(&self) -> Result<(), String> {
        // SAFETY: the handle is the driver's own.
        let context = unsafe { primary_ctx::retain(self.handle) };
        context.map(drop).map_err(|DriverError(code)| {
            format!(
                "the card cannot be opened ({code:?}); `nvidia-smi` shows what else is using it"
            )
        })
    }
}

/// # Errors
/// Why no card can be used, and what to do about it.
pub fn driver() -> Result<&'static Driver, &'static str> {
    static DRIVER: LazyLock<Result<Driver, String>> = LazyLock::new(start);
    DRIVER.as_ref().map_err(String::as_str)
}

fn start() -> Result<Driver, String> {
    // SAFETY: NVIDIA's libraries ask nothing of who loads them.
    if !unsafe { sys::is_culib_present() } {
        return Err(format!("found no NVIDIA driver: {INSTALL}"));
    }
    let failure = |DriverError(code)| match code {
        sys::CUresult::CUDA_ERROR_NO_DEVICE => {
            "NVIDIA's driver finds no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES".to_owned()
        }
        _ => format!("NVIDIA's driver does not start ({code:?}); check `nvidia-smi`"),
    };
    let mut version = 0;
    // SAFETY: this writes one integer.
    unsafe { sys::cuDriverGetVersion(&raw mut version) }.result().map_err(failure)?;
    let version = version as u32;
    if version < OLDEST {
        return Err(format!(
            "the driver is for CUDA {}, not 12 or later: {INSTALL}",
            release(version)
        ));
    }
    let count = result::init().and_then(|()| device::get_count()).map_err(failure)?;
    if count == 0 {
        return Err(failure(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)));
    }
    let cards = (0..count).map(Card::new).collect::<Result<_, _>>().map_err(failure)?;
    Ok(Driver { version, cards })
}
