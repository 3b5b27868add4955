//! A CPU's energy, from the RAPL counters that Linux shows for Intel's and AMD's processors.

use std::fs;
use std::path::{Path, PathBuf};

pub(super) const POWERCAP: &str = "/sys/class/powercap";

/// The counters of all packages and their memory.
pub(super) struct Rapl(Vec<Counter>);

/// In microjoules.
struct Counter {
    file: PathBuf,
    /// Where it wraps around, which a busy processor reaches within the hour.
    range: u64,
    last: Option<u64>,
}

impl Rapl {
    pub fn open(powercap: &Path) -> Result<Self, String> {
        let zones = fs::read_dir(powercap).into_iter().flatten().flatten();
        // `intel-rapl-mmio` repeats a package. Cores are part of theirs, and all is part of `psys`.
        let zones =
            zones.filter(|zone| zone.file_name().to_string_lossy().starts_with("intel-rapl:"));
        let counts = |zone: &PathBuf| {
            let name = fs::read_to_string(zone.join("name")).unwrap_or_default();
            name.starts_with("package") || name.trim() == "dram"
        };
        let counter = |zone: PathBuf| {
            let (file, range) =
                (zone.join("energy_uj"), number(&zone.join("max_energy_range_uj"))?);
            Ok(Counter { last: Some(number(&file)?), file, range })
        };
        let counters = zones.map(|zone| zone.path()).filter(counts).map(counter);
        match counters.collect::<Result<Vec<_>, String>>()? {
            none if none.is_empty() => Err(format!("{} has no RAPL counter", powercap.display())),
            counters => Ok(Self(counters)),
        }
    }

    /// The energy used since the last call.
    pub fn joules(&mut self) -> Option<f64> {
        // Every counter moves on, even after one that fails.
        let used: Vec<_> = self.0.iter_mut().map(Counter::advance).collect();
        Some(used.into_iter().sum::<Option<u64>>()? as f64 / 1e6)
    }
}

impl Counter {
    fn advance(&mut self) -> Option<u64> {
        let now = number(&self.file).ok();
        let (before, now) = std::mem::replace(&mut self.last, now).zip(now)?;
        Some(if now >= before { now - before } else { self.range.checked_sub(before)? + now })
    }
}

fn number(file: &Path) -> Result<u64, String> {
    let text = fs::read_to_string(file).map_err(|cause| cause.to_string());
    text.and_then(|text| text.trim().parse().map_err(|_| "it holds no number".to_owned()))
        .map_err(|problem| format!("cannot read {}: {problem}", file.display()))
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn packages_and_memory_count_once_each_and_across_a_wrap_around() {
        let powercap = tempfile::tempdir().unwrap();
        let root = powercap.path();
        assert!(Rapl::open(root).err().unwrap().contains("no RAPL counter"));
        let zones = [
            ("intel-rapl:0", "package-0", 9_000_000, 1_000_000),
            ("intel-rapl:0:0", "core", 0, 700_000),
            ("intel-rapl:0:1", "dram", 100, 500_100),
            ("intel-rapl:1", "package-1", 0, 4_000_000),
            ("intel-rapl:2", "psys", 0, 9_000_000),
            ("intel-rapl-mmio:0", "package-0", 0, 2_000_000),
        ];
        let write = |zone: &str, file: &str, text: &dyn ToString| {
            fs::create_dir_all(root.join(zone)).unwrap();
            fs::write(root.join(zone).join(file), text.to_string() + "\n").unwrap();
        };
        for (zone, name, before, _) in zones {
            write(zone, "name", &name);
            write(zone, "max_energy_range_uj", &10_000_000);
            write(zone, "energy_uj", &before);
        }
        let mut rapl = Rapl::open(root).unwrap();
        zones.iter().for_each(|(zone, .., after)| write(zone, "energy_uj", after));
        assert_eq!([rapl.joules(), rapl.joules()], [Some(2.0 + 0.5 + 4.0), Some(0.0)]);

        fs::remove_file(root.join("intel-rapl:1/energy_uj")).unwrap();
        assert_eq!(rapl.joules(), None);
        assert!(Rapl::open(root).err().unwrap().contains("intel-rapl:1/energy_uj"));
    }
}
