//! What becomes of each key: every one that a config holds is found in the table or is an error.

mod check;
mod foreign;
mod status;
mod table;
mod unknown;

pub(crate) use check::{check, unsupported};
pub(crate) use foreign::namesakes;
pub(crate) use status::Status;
use table::KEYS;
pub(crate) use unknown::unknown;

/// Longer than any key. No more of an unknown one is shown, or compared with those of the table.
pub(crate) const MAX_LEN: usize = 100;

pub(crate) fn status(key: &str) -> Option<Status> {
    KEYS.iter().find_map(|&(name, status)| (name == key).then_some(status))
}

/// The name that `key` had in older releases, if it had another.
pub(crate) fn former_name(key: &str) -> Option<&'static str> {
    let is_former = |status| matches!(status, Status::Renamed(new) if new == key);
    KEYS.iter().find_map(|&(name, status)| is_former(status).then_some(name))
}

/// Whether a dotted key leads into a block whose keys have no rows.
pub(crate) fn is_inside_open_block(key: &str) -> bool {
    key.match_indices('.')
        .any(|(dot, _)| matches!(status(&key[..dot]), Some(Status::NoEffect | Status::Disabled)))
}

/// The keys that list data sets or their weights.
pub(crate) fn data_lists() -> impl Iterator<Item = &'static str> {
    KEYS.iter()
        .map(|&(key, _)| key)
        .filter(|key| key.ends_with("_data_paths") || key.ends_with("_data_weights"))
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    #[test]
    fn no_key_has_two_rows() {
        let mut seen = BTreeSet::new();
        for (key, _) in KEYS {
            assert!(seen.insert(key), "{key}");
        }
    }

    #[test]
    fn rows_point_only_to_keys_that_work() {
        for &(key, row) in KEYS {
            if let Some((parent, _)) = key.rsplit_once('.') {
                assert_eq!(status(parent), Some(Status::Block), "{key}");
            }
            let other = row.key(key);
            if other != key {
                let works = matches!(
                    status(other),
                    Some(Status::Honoured | Status::NoEffect | Status::Only(_))
                );
                assert!(works, "{key} points to {other}");
            }
        }
    }

    #[test]
    fn every_upstream_key_has_a_row() {
        let upstream = include_str!("../../tests/fixtures/upstream_keys.txt");
        let lacking: Vec<_> = upstream
            .lines()
            .filter(|key| matches!(status(key), None | Some(Status::Retired(_))))
            .collect();
        assert_eq!(lacking, [""; 0]);
        assert!(upstream.lines().count() > 300);
    }

    /// Under each heading of "Keys", a table row names its keys in the first cell with backticks.
    #[test]
    fn the_manual_gives_each_key_its_status() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/compatibility.md");
        let manual = std::fs::read_to_string(path).unwrap();
        let mut documented = BTreeMap::new();
        for section in manual.split_once("\n## Keys").unwrap().1.split("\n### ").skip(1) {
            let heading = section.lines().next().unwrap();
            let rows = section.lines().take_while(|line| !line.starts_with("## "));
            for row in rows.filter(|line| line.starts_with('|')) {
                let cell = row.split('|').find(|cell| cell.contains('`')).unwrap_or("");
                documented.extend(cell.split('`').skip(1).step_by(2).map(|key| (key, heading)));
            }
        }
        for &(key, status) in KEYS {
            let heading = match status {
                Status::Block => None,
                Status::Honoured => Some("Honoured"),
                Status::Restates(_) => Some("Checked against another key"),
                Status::Renamed(_) => Some("Older names"),
                Status::NoEffect => Some("Without effect"),
                Status::Only(_) | Status::Disabled => Some("Accepted at one setting"),
                Status::Refused(_) => Some("Refused"),
                Status::Shadows(..) => Some("Ignored upstream"),
                Status::Retired(_) => Some("Retired"),
            };
            assert_eq!(documented.remove(key), heading, "{key}");
        }
        assert_eq!(documented, BTreeMap::new());
    }
}
