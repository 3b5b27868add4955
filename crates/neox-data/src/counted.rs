//! Counts in messages.

use indicatif::HumanCount;

/// A `count` with its `noun`, as in "1 step" and "1,200 steps".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}
