//! Puts lists, structs and maps together from their leaves, by the levels of Parquet's encoding.
//!
//! The library's own rows copy every string before their size is known, and panic on some types.

use std::ops::Range;

use parquet::basic::{ConvertedType, Repetition};
use parquet::schema::types::Type;
use serde_json::Value;

use super::leaf::Leaf;
use crate::text::json::Object;

/// A field of the schema.
pub(super) struct Node {
    /// The definition level from which it is not null.
    defined: i16,
    /// Its own, among those of its column. There is at least one.
    leaves: Range<usize>,
    kind: Kind,
}

enum Kind {
    Leaf,
    Struct(Vec<(String, Node)>),
    /// With the repetition level at which it gains an element.
    List(i16, Box<Node>),
    /// A list of structs of a key and a value.
    Map(Box<Node>),
}

/// The levels of the field around a node, and the leaves before it.
#[derive(Clone, Copy, Default)]
struct Place {
    defined: i16,
    repeated: i16,
    leaf: usize,
}

impl Node {
    /// `None` for a group without any leaf.
    pub(super) fn new(column: &Type) -> Option<Self> {
        Self::field(column, Place::default())
    }

    fn field(field: &Type, mut place: Place) -> Option<Self> {
        match field.get_basic_info().repetition() {
            Repetition::REPEATED => return Self::list(place, |place| Self::present(field, place)),
            Repetition::OPTIONAL => place.defined += 1,
            Repetition::REQUIRED => {}
        }
        Self::present(field, place)
    }

    fn list(place: Place, element: impl FnOnce(Place) -> Option<Self>) -> Option<Self> {
        let Place { defined, repeated, leaf } = place;
        let element = element(Place { defined: defined + 1, repeated: repeated + 1, leaf })?;
        let leaves = element.leaves.clone();
        Some(Self { defined, leaves, kind: Kind::List(repeated + 1, element.into()) })
    }

    /// `field`, whose own repetition `place` has counted.
    fn present(field: &Type, place: Place) -> Option<Self> {
        let Place { defined, leaf: first, .. } = place;
        if field.is_primitive() {
            return Some(Self { defined, leaves: first..first + 1, kind: Kind::Leaf });
        }
        match (field.get_basic_info().converted_type(), field.get_fields()) {
            (ConvertedType::LIST, [repeated]) if is_repeated(repeated) => {
                Self::list(place, |place| match wrapped(repeated) {
                    Some(element) => Self::field(element, place),
                    None => Self::present(repeated, place),
                })
            }
            (ConvertedType::MAP | ConvertedType::MAP_KEY_VALUE, [pair]) if is_repeated(pair) => {
                let pairs = Self::field(pair, place)?;
                Some(Self { defined, leaves: pairs.leaves.clone(), kind: Kind::Map(pairs.into()) })
            }
            (_, fields) => {
                let (mut leaf, mut nodes) = (first, Vec::new());
                for field in fields {
                    let Some(node) = Self::field(field, Place { leaf, ..place }) else { continue };
                    leaf = node.leaves.end;
                    nodes.push((field.name().to_owned(), node));
                }
                (leaf > first).then_some(Self {
                    defined,
                    leaves: first..leaf,
                    kind: Kind::Struct(nodes),
                })
            }
        }
    }

    /// Takes its next value from the `leaves` of its column.
    pub(super) fn read(&self, leaves: &mut [Leaf]) -> Result<Value, String> {
        let definition = leaves[self.leaves.start].definition();
        let mut without_values = |value| {
            leaves[self.leaves.clone()].iter_mut().for_each(Leaf::skip);
            Ok(value)
        };
        match &self.kind {
            _ if definition < self.defined => without_values(Value::Null),
            Kind::List(..) if definition == self.defined => {
                without_values(Value::Array(Vec::new()))
            }
            Kind::Leaf => leaves[self.leaves.start].take(),
            Kind::Struct(fields) => {
                let mut object = Object::new();
                for (name, field) in fields {
                    // Each struct has the fields of all the others as nulls, which its JSON lacked.
                    let value = Some(field.read(leaves)?).filter(|value| !value.is_null());
                    object.extend(value.map(|value| (name.clone(), value)));
                }
                Ok(object.into())
            }
            Kind::List(repeated, element) => {
                let mut elements = vec![element.read(leaves)?];
                while leaves[self.leaves.start].repetition() == *repeated {
                    elements.push(element.read(leaves)?);
                }
                Ok(elements.into())
            }
            Kind::Map(pairs) => {
                let pairs = pairs.read(leaves)?;
                Ok(pairs.as_array().into_iter().flatten().filter_map(entry).collect())
            }
        }
    }
}

fn entry(pair: &Value) -> Option<(String, Value)> {
    let mut parts = pair.as_object()?.values();
    let key = parts.next()?;
    let key = key.as_str().map_or_else(|| key.to_string(), str::to_owned);
    Some((key, parts.next().cloned().unwrap_or_default()))
}

fn is_repeated(field: &Type) -> bool {
    field.get_basic_info().repetition() == Repetition::REPEATED
}

/// The element inside a list's `repeated` field. Older writers repeat the element itself.
fn wrapped(repeated: &Type) -> Option<&Type> {
    let is_older = repeated.name() == "array" || repeated.name().ends_with("_tuple");
    match repeated.is_group().then(|| repeated.get_fields())? {
        [element] if !is_older && !is_repeated(element) => Some(element),
        _ => None,
    }
}
