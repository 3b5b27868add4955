//! Typed access to the keys of `config.json`.

use neox_config::Activation;
use serde_json::Value;

/// Why a config is refused.
pub(crate) type Result<T> = std::result::Result<T, String>;

/// These limits are far above any real model. Tables of these sizes are made before a weight is
/// read, so a wrong number must not ask for all memory.
pub(crate) const MAX_LAYERS: usize = 1 << 12;
pub(crate) const MAX_POSITIONS: usize = 1 << 20;
pub(crate) const MAX_WIDTH: usize = 1 << 24;

/// An export uses the first name of each function, which is the one that most readers know.
const ACTIVATIONS: [(&str, Activation); 13] = [
    ("gelu", Activation::Gelu),
    ("gelu_python", Activation::Gelu),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
    ("gelu_accurate", Activation::GeluTanh),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("gelu_python_tanh", Activation::GeluTanh),
    ("relu", Activation::Relu),
    ("silu", Activation::Silu),
    ("swish", Activation::Silu),
    ("mish", Activation::Mish),
    ("sigmoid", Activation::Sigmoid),
    ("linear", Activation::Identity),
];

/// transformers' name for `activation`, if it has the function.
pub(crate) fn activation_name(activation: Activation) -> Option<&'static str> {
    ACTIVATIONS.iter().find_map(|&(name, known)| (known == activation).then_some(name))
}

/// One block of keys, over what transformers takes for those that it lacks.
#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    pub given: &'a Value,
    pub defaults: &'a Value,
}

impl<'a> Keys<'a> {
    /// Null counts as absent.
    pub fn value(self, key: &str) -> &'a Value {
        Some(&self.given[key]).filter(|value| !value.is_null()).unwrap_or(&self.defaults[key])
    }

    /// For a key that null turns off, even if it has a default.
    pub fn optional<T>(
        self,
        key: &str,
        read: impl FnOnce(Self, &str) -> Result<T>,
    ) -> Result<Option<T>> {
        let is_on = !self.given.get(key).unwrap_or(&self.defaults[key]).is_null();
        is_on.then(|| read(self, key)).transpose()
    }

    pub fn get<T>(
        self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<T> {
        let value = self.value(key);
        convert(value).ok_or_else(|| match value {
            Value::Null => format!("`{key}` is not set; neox8 takes {expected}"),
            _ => format!("`{key}` is {value}; neox8 takes {expected}"),
        })
    }

    /// Without a default, it is false.
    pub fn flag(self, key: &str) -> Result<bool> {
        self.get(key, "true or false", |value| value.as_bool().or(value.is_null().then_some(false)))
    }

    /// Refuses a switch that asks for `what`.
    pub fn refuse(self, key: &str, what: &str) -> Result<()> {
        match self.flag(key)? {
            true => Err(format!("`{key}` is true; neox8 has no {what}")),
            false => Ok(()),
        }
    }

    pub fn whole(self, key: &str, least: usize, most: usize) -> Result<usize> {
        self.get(key, &format!("a whole number from {least} to {most}"), |value| {
            usize::try_from(value.as_u64()?).ok().filter(|size| (least..=most).contains(size))
        })
    }

    pub fn width(self, key: &str) -> Result<usize> {
        self.whole(key, 1, MAX_WIDTH)
    }

    pub fn number(self, key: &str, range: &str, admit: fn(f64) -> bool) -> Result<f64> {
        self.get(key, &format!("a number {range}"), |value| value.as_f64().filter(|&it| admit(it)))
    }

    pub fn positive(self, key: &str) -> Result<f64> {
        self.number(key, "above 0 in FP32", |n| n > 0.0 && (n as f32).is_normal())
    }

    pub fn activation(self, key: &str) -> Result<Activation> {
        let expected = format!("one of {}", ACTIVATIONS.map(|(name, _)| name).join(", "));
        self.get(key, &expected, |value| {
            ACTIVATIONS.iter().find_map(|&(name, activation)| (value == name).then_some(activation))
        })
    }

    /// The count of heads in `key`, which must divide the `whole` that is in `whole_key`.
    pub fn heads(self, key: &str, whole_key: &str, whole: usize) -> Result<usize> {
        match self.whole(key, 1, neox_config::Model::MOST_PUBLISHED_HEADS)? {
            heads if whole.is_multiple_of(heads) => Ok(heads),
            heads => Err(format!("`{key}` {heads} does not divide `{whole_key}` {whole}")),
        }
    }
}

/// The keys of all these objects. The later win.
pub(crate) fn joined<const N: usize>(objects: [Value; N]) -> Value {
    let entries =
        |object| if let Value::Object(entries) = object { entries } else { unreachable!() };
    objects.into_iter().flat_map(entries).collect()
}
