//! Finds keys in the table.

use super::Status;
use super::table::KEYS;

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
