//! The ways in which neox8 can treat a key.

use Status::{Honoured, Renamed, Restates, Retired, Shadows};

/// What neox8 does with a key. Values in the table are written as in YAML, without quotes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    /// Read, and checked, in `resolve`.
    Honoured,
    /// Sets nothing, and `resolve` sees that it agrees with the given key.
    Restates(&'static str),
    /// An older name of the given key, which is read under either.
    Renamed(&'static str),
    /// Holds keys that have rows of their own.
    Block,
    /// Cannot change the maths, whatever it holds.
    NoEffect,
    /// These values say what neox8 does anyway; any other is refused.
    Only(&'static [&'static str]),
    /// The block of a feature that neox8 lacks; refused unless it says `enabled: false`.
    Disabled,
    /// Refused when set, with this reason.
    Refused(&'static str),
    /// Upstream obeys the first field's key and not this one. It may repeat that key's value or
    /// hold the second field, its default.
    Shadows(&'static str, &'static str),
    /// Upstream refuses it too; the key given here does its job.
    Retired(&'static str),
}

impl Status {
    /// The key to write in place of `name`, which has this status.
    pub(super) fn key(self, name: &'static str) -> &'static str {
        match self {
            Restates(key) | Renamed(key) | Retired(key) | Shadows(key, _) => key,
            _ => name,
        }
    }

    /// Whether `resolve` asks for the key by this name.
    pub(crate) fn is_read(self) -> bool {
        matches!(self, Honoured | Restates(_))
    }
}
