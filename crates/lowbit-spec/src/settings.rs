//! Structs of settings whose names, defaults and bounds stand in one place.

/// The values that a setting takes. NaN and infinity are never among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bounds {
    /// Above 0.
    Positive,
    /// At least 0.
    NonNegative,
    /// From 0 to 1.
    Fraction,
    /// At least 0 and below 1, as a decay rate is.
    BelowOne,
    /// At least 1e-30: with less, a gradient that has always been zero would divide 0 by 0.
    Epsilon,
    /// A whole number.
    Whole,
    /// A whole number of at least 1.
    Count,
    /// Off or on.
    Switch,
}

impl Bounds {
    /// Refuses a `value` that is out of these bounds for the setting `name`.
    pub fn check(self, name: &'static str, value: f64) -> Result<(), InvalidSetting> {
        let (holds, expected) = match self {
            Self::Positive => (value > 0.0, "positive"),
            Self::NonNegative | Self::Whole | Self::Switch => (value >= 0.0, "at least 0"),
            Self::Fraction => ((0.0..=1.0).contains(&value), "from 0 to 1"),
            Self::BelowOne => ((0.0..1.0).contains(&value), "at least 0 and below 1"),
            Self::Epsilon => (value >= 1e-30, "at least 1e-30"),
            Self::Count => (value >= 1.0, "at least 1"),
        };
        InvalidSetting { name, value, expected }.unless(holds && value.is_finite())
    }
}

/// One field of a struct of settings.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// The field's name.
    pub name: &'static str,
    /// Its value; 0 or 1 for a switch.
    pub value: f64,
    /// The values that it takes.
    pub bounds: Bounds,
}

/// A setting is out of range.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("`{name}` is {value}, and must be {expected}")]
pub struct InvalidSetting {
    /// The setting.
    pub name: &'static str,
    /// What it was given.
    pub value: f64,
    /// What it takes.
    pub expected: &'static str,
}

impl InvalidSetting {
    /// This error, unless a condition `holds`.
    pub fn unless(self, holds: bool) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(self) }
    }
}

pub(crate) fn check_all(settings: Vec<Setting>) -> Result<(), InvalidSetting> {
    settings.into_iter().try_for_each(|it| it.bounds.check(it.name, it.value))
}

/// Declares a struct as Burn's `Config` derive would, and lets its fields be listed and set by name.
macro_rules! settings {
    (@from bool, $value:expr) => { $value != 0.0 };
    (@from $type:ident, $value:expr) => { $value as $type };
    (@into bool, $value:expr) => { f64::from($value) };
    (@into $type:ident, $value:expr) => { $value as f64 };
    ($(#[$doc:meta])* $name:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ident = $default:expr, $bounds:ident;)+
    }) => { pastey::paste! {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$field_doc])*
            #[doc = concat!("\nThe default is ", stringify!($default), ".")]
            pub $field: $type,)+
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default),+ }
            }
        }

        impl $name {
            /// The defaults.
            pub fn new() -> Self {
                Self::default()
            }

            $(#[doc = concat!("Sets [`", stringify!($field), "`](Self::", stringify!($field), ").")]
            #[must_use]
            pub fn [<with_ $field>](mut self, $field: $type) -> Self {
                self.$field = $field;
                self
            })+

            /// Its fields.
            pub fn settings(&self) -> Vec<$crate::Setting> {
                vec![$($crate::Setting {
                    name: stringify!($field),
                    value: settings!(@into $type, self.$field),
                    bounds: $crate::Bounds::$bounds,
                }),+]
            }

            /// Sets the field `name`, if it has one.
            pub fn set(&mut self, name: &str, value: f64) {
                $(if name == stringify!($field) {
                    self.$field = settings!(@from $type, value);
                })+
            }
        }

        #[cfg(feature = "burn")]
        impl burn::config::Config for $name {}
    }};
}
pub(crate) use settings;
