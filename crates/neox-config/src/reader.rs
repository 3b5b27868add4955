//! Typed, range-checked access to keys. It records what was read, so that a key which a run never
//! consults is reported and cannot be dropped silently.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde_json::Value;

use crate::config::Source;
use crate::keys::{self, Status};
use crate::yaml::quote;
use crate::{Config, Error, paths};

/// The largest size of one dimension, so that it fits the 32-bit indices of kernels and data files.
pub(crate) const MAX_SIZE: u64 = i32::MAX as u64;

/// The numbers that a key may hold. All of them must also fit a 32-bit float.
#[derive(Clone, Copy)]
pub(crate) enum Bounds {
    Positive,
    NonNegative,
    Fraction,
    BelowOne,
}

impl Bounds {
    /// Judges the number as kernels will see it: 1e-60 is 0 there, and 1 - 1e-9 is 1.
    fn admit(self, value: &Value) -> Option<f64> {
        let number = value.as_f64()?;
        let narrow = number as f32;
        let inside = match self {
            Self::Positive => narrow > 0.0,
            Self::NonNegative => true,
            Self::Fraction => number <= 1.0,
            Self::BelowOne => narrow < 1.0,
        };
        (inside && number >= 0.0 && narrow.is_finite()).then_some(number)
    }

    /// The number, or what is wrong with it.
    pub(crate) fn check(self, value: &Value) -> Result<f64, String> {
        self.admit(value).ok_or_else(|| mismatch(self.describe(), value))
    }

    fn describe(self) -> &'static str {
        match self {
            Self::Positive => "an FP32 number above 0",
            Self::NonNegative => "an FP32 number of at least 0",
            Self::Fraction => "a fraction from 0 to 1",
            Self::BelowOne => "a number of at least 0 and below 1",
        }
    }
}

pub(crate) struct Reader<'a> {
    pub(crate) config: &'a Config,
    /// The keys that are set and have had no effect so far.
    unread: Vec<String>,
}

impl<'a> Reader<'a> {
    /// Fails if the config holds a key that the table refuses or lacks.
    pub(crate) fn new(config: &'a Config) -> Result<Self, Error> {
        let unread = keys::check(config)?;
        Ok(Self { config, unread })
    }

    /// One line that names every key without effect, those of one block as `block.{a, b}`.
    pub(crate) fn summary(self) -> Option<String> {
        let Self { config, mut unread } = self;
        unread.retain(|key| {
            !matches!(
                config.source(key),
                Some(Source::Flag(_) | Source::Model(_) | Source::Recipe(_))
            )
        });
        let names: Vec<_> =
            unread.iter().map(|key| key.rsplit_once('.').unwrap_or(("", key))).collect();
        let groups: Vec<_> = names
            .chunk_by(|(a, _), (b, _)| a == b)
            .map(|group| {
                let list = group.iter().map(|&(_, name)| name).collect::<Vec<_>>().join(", ");
                match (group[0].0, group.len()) {
                    ("", _) => list,
                    (block, 1) => format!("{block}.{list}"),
                    (block, _) => format!("{block}.{{{list}}}"),
                }
            })
            .collect();
        (!groups.is_empty())
            .then(|| format!("keys without effect on this run: {}", groups.join(", ")))
    }

    pub(crate) fn value(&mut self, key: &str) -> Option<&'a Value> {
        debug_assert!(keys::status(key).is_some_and(Status::is_read), "{key}");
        let key = self.config.spelling(key);
        self.unread.retain(|other| other != key);
        self.config.get(key)
    }

    /// Counts `key` as without effect, for a setting that the table alone would pass in silence.
    pub(crate) fn report_idle(&mut self, key: &str) {
        if !self.unread.iter().any(|other| other == key) {
            self.unread.push(key.to_owned());
        }
    }

    /// Runs `read` for its checks. Unless `effective`, the keys it reads still count as unread.
    pub(crate) fn effective_if<T>(
        &mut self,
        effective: bool,
        read: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let before = (!effective).then(|| self.unread.clone());
        let result = read(self);
        if let Some(before) = before {
            self.unread = before;
        }
        result
    }

    /// Reads a key through `convert`, whose error says what is wrong with the value.
    pub(crate) fn convert<T>(
        &mut self,
        key: &str,
        convert: impl FnOnce(&'a Value) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        self.value(key).map(convert).transpose().map_err(|problem| self.error(key, problem))
    }

    /// Reads a key through `convert`, which returns `None` for anything but what is `expected`.
    pub(crate) fn parse<T>(
        &mut self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        self.convert(key, |value| convert(value).ok_or_else(|| mismatch(expected, value)))
    }

    pub(crate) fn switch(&mut self, key: &str) -> Result<Option<bool>, Error> {
        self.parse(key, "true or false", Value::as_bool)
    }

    /// Whether `key` holds `word`, in place of what it usually does. If so, it counts as read.
    pub(crate) fn word(&mut self, key: &str, word: &str) -> bool {
        self.config.is_word(key, word) && self.value(key).is_some()
    }

    /// A switch that is off by default.
    pub(crate) fn flag(&mut self, key: &str) -> Result<bool, Error> {
        Ok(self.switch(key)? == Some(true))
    }

    pub(crate) fn whole<T: Copy + Into<u64> + TryFrom<u64>>(
        &mut self,
        key: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, Error> {
        let range: RangeInclusive<u64> = (*range.start()).into()..=(*range.end()).into();
        let expected = match (range.start(), range.end()) {
            (low, &u64::MAX) => format!("a whole number of at least {low}"),
            (low, high) => format!("a whole number from {low} to {high}"),
        };
        self.parse(key, &expected, |it| as_whole(it).filter(|n| range.contains(n))?.try_into().ok())
    }

    /// A number of steps, at least 1.
    pub(crate) fn count(&mut self, key: &str) -> Result<Option<u64>, Error> {
        self.whole(key, 1..=u64::MAX)
    }

    /// A dimension, from 1 to [`MAX_SIZE`].
    pub(crate) fn size(&mut self, key: &str) -> Result<Option<usize>, Error> {
        Ok(self.whole(key, 1..=MAX_SIZE)?.map(|n| n as usize))
    }

    pub(crate) fn required_size(&mut self, key: &str) -> Result<usize, Error> {
        self.size(key)?.ok_or_else(|| self.missing(key))
    }

    pub(crate) fn number(&mut self, key: &str, bounds: Bounds) -> Result<Option<f64>, Error> {
        self.convert(key, |value| bounds.check(value))
    }

    /// One of lowbit-spec's settings, as a number.
    pub(crate) fn setting(
        &mut self,
        key: &str,
        bounds: lowbit_spec::Bounds,
    ) -> Result<Option<f64>, Error> {
        use lowbit_spec::Bounds::*;
        let bounds = match bounds {
            Switch => return Ok(self.switch(key)?.map(f64::from)),
            Whole | Count => {
                let least = u64::from(bounds == Count);
                return Ok(self.whole(key, least..=u64::MAX)?.map(|number| number as f64));
            }
            Positive | Epsilon => Bounds::Positive,
            NonNegative => Bounds::NonNegative,
            Fraction => Bounds::Fraction,
            BelowOne => Bounds::BelowOne,
        };
        self.number(key, bounds)
    }

    /// A list of numbers. `shape` returns `None` unless there are as many as `count` says.
    pub(crate) fn numbers<T>(
        &mut self,
        key: &str,
        count: &str,
        bounds: Bounds,
        shape: impl FnOnce(&[f64]) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let expected = format!("a list of {count}, each {}", bounds.describe());
        self.parse(key, &expected, |value| {
            let numbers = value.as_array()?.iter().map(|item| bounds.admit(item));
            shape(&numbers.collect::<Option<Vec<_>>>()?)
        })
    }

    pub(crate) fn path(&mut self, key: &str) -> Result<Option<PathBuf>, Error> {
        self.convert(key, paths::from_value)
    }

    pub(crate) fn choice<T: Clone>(
        &mut self,
        key: &str,
        options: &[(&str, T)],
    ) -> Result<Option<T>, Error> {
        self.convert(key, |value| choose(value, options))
    }

    pub(crate) fn error(&self, key: &str, problem: impl ToString) -> Error {
        self.config.error(self.config.spelling(key), problem)
    }

    /// The error of a `key` whose value does not go with that of `other`, which ends `problem`.
    pub(crate) fn conflict(&self, key: &str, problem: impl Display, other: &str) -> Error {
        match self.config.overrules(other, key) {
            true => self.error_after(&[other], key, problem),
            false => self.error(key, format!("{problem}, from {}", self.config.origin(other))),
        }
    }

    /// An error in `key`, unless the command line has changed one of `causes` under it. The file
    /// was sound then, and the flag is to blame.
    pub(crate) fn error_after(&self, causes: &[&str], key: &str, problem: impl Display) -> Error {
        match causes.iter().find(|cause| self.config.overrules(cause, key)) {
            Some(cause) => {
                self.error(cause, format!("conflicts with {}: {problem}", self.config.origin(key)))
            }
            None => self.error(key, problem),
        }
    }

    pub(crate) fn missing(&self, key: &str) -> Error {
        Error::Missing(format!("`{key}` is needed, but is not set in {}", self.config.files()))
    }
}

fn mismatch(expected: &str, found: &Value) -> String {
    let is_quoted_scalar =
        |text: &str| matches!(text.parse(), Ok(Value::Number(_) | Value::Bool(_)));
    let hint =
        if found.as_str().is_some_and(is_quoted_scalar) { "; remove the quotes" } else { "" };
    format!("expected {expected}, found {}{hint}", quote(found))
}

/// Looks a name up in any case, or says which names there are.
pub(crate) fn choose<T: Clone>(value: &Value, options: &[(&str, T)]) -> Result<T, String> {
    let found = value
        .as_str()
        .and_then(|text| options.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)));
    found.map(|(_, choice)| choice.clone()).ok_or_else(|| {
        let names: Vec<_> = options.iter().map(|&(name, _)| name).collect();
        keys::unsupported(value, &names)
    })
}

/// An integer, or a float such as `1e5` that is exactly one.
pub(crate) fn as_whole(value: &Value) -> Option<u64> {
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    value.as_u64().or_else(|| {
        let number = value.as_f64()?;
        (number.fract() == 0.0 && (0.0..=EXACT).contains(&number)).then_some(number as u64)
    })
}
