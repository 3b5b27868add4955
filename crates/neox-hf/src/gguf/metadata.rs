//! The keys and values at the start of a GGUF file.

use gguf_rs_lib::format::{self, GGUFValueType, MetadataArray, MetadataValue};

/// What a key can hold, alone or in an array. llama.cpp insists on each key's exact type.
pub(super) trait Value {
    const TYPE: GGUFValueType;

    fn wrap(self) -> MetadataValue;
}

macro_rules! values {
    ($($rust:ty => $variant:ident),*) => {$(
        impl Value for $rust {
            const TYPE: GGUFValueType = GGUFValueType::$variant;

            fn wrap(self) -> MetadataValue {
                MetadataValue::$variant(self.into())
            }
        }
    )*};
}

values!(u32 => U32, i32 => I32, f32 => F32, bool => Bool, &str => String, String => String);

impl<T: Value> Value for Vec<T> {
    const TYPE: GGUFValueType = GGUFValueType::Array;

    fn wrap(self) -> MetadataValue {
        let (length, values) = (self.len() as u64, self.into_iter().map(T::wrap).collect());
        MetadataValue::Array(MetadataArray { element_type: T::TYPE, length, values }.into())
    }
}

#[derive(Default)]
pub(super) struct Metadata(pub format::Metadata);

impl Metadata {
    pub(super) fn add(&mut self, key: &str, value: impl Value) {
        self.0.insert(key.to_owned(), value.wrap());
    }
}
