//! What Linux's control groups leave to this process, in a container or a batch job.
//!
//! `sysinfo` reads their limit on memory, but not the one on swap.

use std::fs;
use std::path::{Path, PathBuf};

/// The most bytes that this process can hold, on a machine with this much `memory` and `swap`.
pub(super) fn capacity(memory: u64, swap: u64) -> u64 {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    within(&groups(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo")), memory, swap)
}

/// Every group's limits hold for those inside it. Each version of cgroups has its own file names.
fn within(groups: &[PathBuf], memory: u64, swap: u64) -> u64 {
    // `max`, like a missing file, sets no limit.
    let number = |file: PathBuf| fs::read_to_string(file).ok()?.trim().parse::<u64>().ok();
    let least = |name: &str, most: u64| {
        groups.iter().filter_map(|group| number(group.join(name))).fold(most, u64::min)
    };
    let memory = least("memory.max", least("memory.limit_in_bytes", memory));
    // In version 1, a group with a swappiness of 0 is killed at its limit and never swapped.
    let swappiness = groups.iter().find_map(|group| number(group.join("memory.swappiness")));
    let swap = if swappiness == Some(0) { 0 } else { least("memory.swap.max", swap) };
    least("memory.memsw.limit_in_bytes", memory.saturating_add(swap))
}

/// The folders of the process's groups and of those around them, innermost first, from its `cgroup`
/// and `mountinfo` files.
fn groups(memberships: &str, mounts: &str) -> Vec<PathBuf> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let of_mount = |line: &str| {
        let (place, system) = line.split_once(" - ")?;
        let [place, system] = [place, system].map(|part| part.split(' ').collect::<Vec<_>>());
        let (&[_, _, _, root, point, ..], &[kind, _, options, ..]) = (&place[..], &system[..])
        else {
            return None;
        };
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let is_mounted = match kind {
                "cgroup2" => controllers.is_empty(),
                "cgroup" => has_memory(controllers) && has_memory(options),
                _ => false,
            };
            is_mounted.then_some(Path::new(path))
        })?;
        // A container may be shown only its own part of the tree.
        let inside = own.strip_prefix(root).unwrap_or(Path::new(""));
        Some(inside.ancestors().map(|group| Path::new(point).join(group)).collect::<Vec<_>>())
    };
    mounts.lines().filter_map(of_mount).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On a machine with 64 of memory and 32 of swap, where `mount` is a kind and its options.
    fn capacity_with(membership: &str, root: &str, mount: &str, files: &[(&str, &str)]) -> u64 {
        let folder = tempfile::tempdir().unwrap();
        for (name, limit) in files {
            let file = folder.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{limit}\n")).unwrap();
        }
        let mounts = format!(
            "22 1 8:1 / / rw - ext4 /dev/sda rw\n30 22 0:26 {root} {} rw shared:4 - {mount}\n",
            folder.path().display()
        );
        within(&groups(&format!("7:cpu,cpuacct:/other\n{membership}\n"), &mounts), 64, 32)
    }

    #[test]
    fn version_2_bounds_memory_and_swap_apart_at_every_level() {
        let capacity = |files: &[_]| capacity_with("0::/job/step", "/", "cgroup2 none rw", files);
        assert_eq!(capacity(&[("job/memory.max", "max"), ("job/memory.swap.max", "max")]), 96);
        assert_eq!(capacity(&[("job/step/memory.max", "8")]), 40);
        assert_eq!(capacity(&[("job/step/memory.max", "8"), ("job/step/memory.swap.max", "0")]), 8);
        assert_eq!(capacity(&[("job/memory.swap.max", "0")]), 64);
        let nested = [
            ("memory.swap.max", "2"),
            ("job/memory.max", "8"),
            ("job/step/memory.max", "16"),
            ("job/step/memory.swap.max", "100"),
            ("other/memory.max", "1"),
        ];
        assert_eq!(capacity(&nested), 10);
    }

    #[test]
    fn version_1_bounds_memory_and_its_sum_with_swap() {
        let capacity =
            |files: &[_]| capacity_with("4:memory:/job/step", "/", "cgroup none rw,memory", files);
        let memory = ("job/memory.limit_in_bytes", "8");
        assert_eq!(capacity(&[("job/step/memory.limit_in_bytes", "9223372036854771712")]), 96);
        assert_eq!(capacity(&[memory, ("job/step/memory.swappiness", "60")]), 40);
        assert_eq!(capacity(&[memory, ("job/memory.memsw.limit_in_bytes", "12")]), 12);
        assert_eq!(capacity(&[memory, ("job/step/memory.swappiness", "0")]), 8);
    }

    #[test]
    fn a_container_finds_its_groups_under_the_root_that_it_is_shown() {
        let files = [("memory.memsw.limit_in_bytes", "16"), ("job/memory.limit_in_bytes", "4")];
        let capacity =
            |own, files| capacity_with(own, "/docker/a", "cgroup cgroup rw,memory", files);
        assert_eq!(capacity("4:memory:/docker/a", &files), 16);
        assert_eq!(capacity("4:memory:/docker/a/job", &files[1..]), 36);
    }
}
