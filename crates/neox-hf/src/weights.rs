//! A model's tensors, checked against its config.

use std::collections::BTreeMap;

use neox_config::Model;

use crate::families::Names;
use crate::layout::{self, HEAD, Piece, TABLE};
use crate::shards::{self, Stored};
use crate::source::Source;
use crate::{Dtype, Error, Result, Tensor};

/// A message lists this many tensors, and counts the rest.
const NAMED: usize = 3;

/// The weights of an [`HfModel`](crate::HfModel): exactly those that its config describes.
#[derive(Debug)]
pub struct Weights {
    origin: String,
    /// By the parameter's path.
    parameters: BTreeMap<String, Pieces>,
    dtype: Dtype,
}

#[derive(Debug)]
struct Pieces {
    shape: Vec<usize>,
    pieces: Vec<(Piece, Stored)>,
}

impl Weights {
    pub(crate) fn open(
        source: &Source,
        names: &Names,
        model: &Model,
        vocab: usize,
    ) -> Result<Self> {
        let mut found = by_short_name(names, shards::list(source)?)?;
        let short =
            |name: &str| layout::short_name(names, name).expect("it is no buffer").to_owned();
        // Writers keep the table, the head or both of a tied pair.
        let table = short(&(layout::layer_name(names, "embed_in") + ".weight"));
        let spare_head = found.remove_entry(HEAD).and_then(|(name, head)| {
            if model.tied_head && found.contains_key(&table) {
                return Some(head);
            }
            found.insert(if model.tied_head { table } else { name }, head)
        });

        let (mut parameters, mut missing, mut dtypes) = (BTreeMap::new(), Vec::new(), Vec::new());
        for parameter in model.parameters(vocab) {
            let mut pieces = Vec::new();
            for piece in layout::pieces(names, &parameter) {
                match found.remove(&short(&piece.name)) {
                    Some(stored) => {
                        dtypes.push(check(&stored, &piece.shape)?);
                        pieces.push((piece, stored));
                    }
                    None => missing.push(piece.name),
                }
            }
            parameters.insert(parameter.path, Pieces { shape: parameter.shape, pieces });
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
        let weights = Self { origin: source.to_string(), parameters, dtype };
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

    /// Reads one of the model's [parameters](Model::parameters) from the disk, by its path.
    pub fn read(&self, path: &str) -> Result<Tensor> {
        let absent = || Error::input(&self.origin, format!("it has no tensor `{path}`"));
        let (Pieces { shape, pieces }, dtype) =
            (self.parameters.get(path).ok_or_else(absent)?, self.dtype);
        if let [(piece, stored)] = &pieces[..]
            && piece.is_whole()
        {
            return Ok(stored.read()?.cast(dtype));
        }
        let bytes = vec![0; shape.iter().product::<usize>() * dtype.size()];
        let mut parameter = Tensor { dtype, shape: shape.clone(), bytes };
        for (piece, stored) in pieces {
            piece.paste(stored.read()?.cast(dtype), &mut parameter);
        }
        Ok(parameter)
    }
}

fn by_short_name(names: &Names, tensors: Vec<Stored>) -> Result<BTreeMap<String, Stored>> {
    let mut named = BTreeMap::<_, Stored>::new();
    for stored in tensors {
        let Some(name) = layout::short_name(names, &stored.name) else { continue };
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
