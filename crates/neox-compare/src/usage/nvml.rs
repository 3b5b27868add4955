//! An NVIDIA GPU's energy and utilisation, from its driver's management library.

use std::env;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::Reading;

pub(super) struct Gpu {
    nvml: Nvml,
    /// NVML's number for it.
    index: u32,
    millijoules: Option<u64>,
}

/// A GPU as NVML lists it.
struct Card {
    uuid: String,
    model: String,
}

impl Gpu {
    /// The GPU that CUDA calls `index`.
    pub fn open(index: usize) -> Result<Self, String> {
        let failed = |error: NvmlError| format!("NVML failed: {error}");
        let nvml = Nvml::init().map_err(failed)?;
        let card = |index| {
            let device = nvml.device_by_index(index)?;
            Ok(Card { uuid: device.uuid()?, model: device.name()? })
        };
        let cards: Result<Vec<_>, _> =
            (0..nvml.device_count().map_err(failed)?).map(card).collect();
        let visible = env::var("CUDA_VISIBLE_DEVICES").ok();
        let by_bus = env::var("CUDA_DEVICE_ORDER").is_ok_and(|order| order == "PCI_BUS_ID");
        let index = locate(index, &cards.map_err(failed)?, visible.as_deref(), by_bus)? as u32;
        let mut gpu = Self { nvml, index, millijoules: None };
        gpu.read();
        Ok(gpu)
    }

    /// The energy since the last call, which GPUs count from Volta on, and the latest utilisation.
    pub fn read(&mut self) -> Reading {
        let device = self.nvml.device_by_index(self.index).ok();
        let now = device.as_ref().and_then(|device| device.total_energy_consumption().ok());
        let used = std::mem::replace(&mut self.millijoules, now).zip(now);
        let rates = device.and_then(|device| device.utilization_rates().ok());
        Reading {
            joules: used.and_then(|(before, now)| Some(now.checked_sub(before)? as f64 / 1e3)),
            gpu_utilisation: rates.map(|rates| f64::from(rates.gpu) / 100.0),
        }
    }
}

/// NVML lists every card in the order of the bus. CUDA lists the visible ones, fastest first.
fn locate(
    index: usize,
    cards: &[Card],
    visible: Option<&str>,
    by_bus: bool,
) -> Result<usize, String> {
    let unknown = || format!("NVML has no whole GPU that is cuda:{index}");
    let number = match visible.map(|list| list.split(',').nth(index).unwrap_or("").trim()) {
        None => index,
        Some(uuid) if uuid.starts_with("GPU-") => {
            return cards.iter().position(|card| card.uuid.starts_with(uuid)).ok_or_else(unknown);
        }
        Some(number) => number.parse().map_err(|_| unknown())?,
    };
    if !by_bus && cards.iter().any(|card| card.model != cards[0].model) {
        return Err("with GPUs of several models, set CUDA_DEVICE_ORDER=PCI_BUS_ID".to_owned());
    }
    (number < cards.len()).then_some(number).ok_or_else(unknown)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cudas_index_finds_its_card_or_none_but_never_another() {
        let card = |(uuid, model): (&str, &str)| Card { uuid: uuid.into(), model: model.into() };
        let cards = [("GPU-aa", "H100"), ("GPU-bb", "H100"), ("GPU-cc", "T4")].map(card);
        assert_eq!(locate(1, &cards[..2], None, false), Ok(1));
        assert_eq!(locate(0, &cards[..2], Some("1, 0"), false), Ok(1));
        assert_eq!(locate(1, &cards, Some("GPU-aa,GPU-c"), false), Ok(2));
        assert_eq!(locate(0, &cards, Some("2"), true), Ok(2));
        assert!(locate(0, &cards, None, false).unwrap_err().contains("PCI_BUS_ID"));
        assert!(locate(0, &cards[..2], Some("MIG-aa"), false).is_err());
        assert!(locate(0, &cards[..2], Some("2"), false).is_err());
    }
}
