//! DeepSpeed's keys for what is to wait on the host or on a disk.

use crate::reader::Reader;
use crate::{Error, Offload, Place};

pub(super) fn read(keys: &mut Reader) -> Result<Offload, Error> {
    Ok(Offload {
        weights: place(keys, "offload_param", &["cpu_offload_param", "cpu_offload_params"])?,
        state: place(keys, "offload_optimizer", &["cpu_offload"])?,
    })
}

/// A `block` that names a device wins over the `older` switches.
fn place(keys: &mut Reader, block: &str, older: &[&str]) -> Result<Place, Error> {
    let [device, folder] =
        ["device", "nvme_path"].map(|it| format!("zero_optimization.{block}.{it}"));
    let places = [("none", Some(Place::Device)), ("cpu", Some(Place::Host)), ("nvme", None)];
    let named = keys.choice(&device, &places)?;
    let mut is_on = false;
    for switch in older.iter().map(|it| format!("zero_optimization.{it}")) {
        is_on |= keys.effective_if(named.is_none(), |keys| keys.flag(&switch))?;
    }
    match named {
        None => Ok(if is_on { Place::Host } else { Place::Device }),
        Some(Some(place)) => Ok(place),
        Some(None) => keys
            .path(&folder)?
            .map(Place::File)
            .ok_or_else(|| keys.error(&device, format!("`nvme` needs a folder; set `{folder}`"))),
    }
}
