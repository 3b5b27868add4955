//! A model's tensors, checked against its config.

use std::collections::BTreeMap;

use neox_config::{Model, Parameter};

use crate::layout::{self, HEAD, TABLE};
use crate::shards::{self, Stored};
use crate::source::Source;
use crate::{Dtype, Error, Result, Tensor};

/// A message lists this many tensors, and counts the rest.
const NAMED: usize = 3;

/// The weights of an [`HfModel`](crate::HfModel): exactly those that its config describes.
#[derive(Debug)]
pub struct Weights {
    origin: String,
    tensors: BTreeMap<String, Stored>,
    dtype: Dtype,
}

impl Weights {
    pub(crate) fn open(source: &Source, model: &Model, vocab: usize) -> Result<Self> {
        let mut found = by_own_name(shards::list(source)?)?;
        // Writers keep the table, the head or both of a tied pair.
        let spare_head = found.remove_entry(HEAD).and_then(|(name, head)| {
            if model.tied_head && found.contains_key(TABLE) {
                return Some(head);
            }
            found.insert(if model.tied_head { TABLE.to_owned() } else { name }, head)
        });

        let (mut tensors, mut missing, mut dtypes) = (BTreeMap::new(), Vec::new(), Vec::new());
        for Parameter { path: name, shape, .. } in model.parameters(vocab) {
            match found.remove(&name) {
                Some(stored) => {
                    dtypes.push(check(&stored, &shape)?);
                    tensors.insert(name, stored);
                }
                None => missing.push(layout::stored_name(&name)),
            }
        }
        let unknown: Vec<_> = found.into_values().map(|stored| stored.name).collect();
        let faults = [("lack", missing), ("hold the unknown", unknown)];
        let faults: Vec<_> = (faults.iter().filter(|(_, names)| !names.is_empty()))
            .map(|(verb, names)| format!("{verb} {}", name_some(names)))
            .collect();
        if !faults.is_empty() {
            let problem =
                format!("the weights do not fit config.json: they {}", faults.join("; they "));
            return Err(Error::input(source, problem));
        }

        dtypes.dedup();
        let dtype = if let [only] = dtypes[..] { only } else { Dtype::F32 };
        let weights = Self { origin: source.to_string(), tensors, dtype };
        if let Some(head) = spare_head {
            check(&head, &[vocab, model.hidden])?;
            if head.read()?.cast(dtype) != weights.read(TABLE)? {
                return Err(head.error(
                    "differs from the token table, but `tie_word_embeddings` is true in config.json",
                ));
            }
        }
        Ok(weights)
    }

    /// The type that [`read`](Self::read) gives: the stored one, or FP32 if several are stored.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Reads one tensor from the disk, by its name less `gpt_neox.`.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let absent = || Error::input(&self.origin, format!("it has no tensor `{name}`"));
        Ok(self.tensors.get(name).ok_or_else(absent)?.read()?.cast(self.dtype))
    }
}

fn by_own_name(tensors: Vec<Stored>) -> Result<BTreeMap<String, Stored>> {
    let mut named = BTreeMap::<_, Stored>::new();
    for stored in tensors {
        let Some(name) = layout::own_name(&stored.name) else { continue };
        if let Some(Stored { name: first, file, .. }) = named.get(name) {
            return Err(stored.error(format!("repeats `{first}` of {}", file.display())));
        }
        named.insert(name.to_owned(), stored);
    }
    Ok(named)
}

fn check(stored: &Stored, shape: &[usize]) -> Result<Dtype> {
    if stored.shape != shape {
        let problem = format!("has the shape {:?}, but config.json gives {shape:?}", stored.shape);
        return Err(stored.error(problem));
    }
    stored.dtype()
}

fn name_some(names: &[String]) -> String {
    let listed: Vec<_> = names.iter().take(NAMED).map(|name| format!("`{name}`")).collect();
    match names.len() - listed.len() {
        0 => listed.join(", "),
        more => format!("{} and {more} more", listed.join(", ")),
    }
}
