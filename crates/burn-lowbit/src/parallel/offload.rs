//! Memory other than the device's, as in Ren et al.'s ZeRO-Offload.

use burn::tensor::Device;

use super::Scratch;
use crate::Error;

/// Where tensors wait between their uses.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Place {
    /// On the device that computes with them.
    #[default]
    Device,
    /// In the host's memory.
    Host,
    /// In a file.
    File(Scratch),
}

/// What waits away from the device. By default nothing does.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Offload {
    /// The matrices, which are then [parked](super::Parallel::park), and come to the device a stage ahead
    /// of their use. Replicas then divide them, whatever their [`Sharding`](super::Sharding) says.
    pub weights: Place,
    /// The optimizer's state. Unless that is on the device, the host sums the gradients, which leave the
    /// device a stage at a time, and makes the updates.
    pub state: Place,
}

impl Offload {
    /// Whether every read and write of its files has succeeded. A step checks this before it updates.
    ///
    /// # Errors
    /// The first that has not. Nothing that was computed since then is of use.
    pub fn check(&self) -> Result<(), Error> {
        [&self.weights, &self.state].into_iter().try_for_each(|place| match place {
            Place::File(scratch) => scratch.check(),
            _ => Ok(()),
        })
    }

    /// Whether the host makes the updates.
    pub fn updates_on_host(&self) -> bool {
        !matches!(self.state, Place::Device)
    }

    /// Where a parameter that computes on `device` is updated.
    pub(crate) fn site(&self, device: &Device) -> Device {
        if self.updates_on_host() { Device::flex() } else { device.clone().inner() }
    }
}
