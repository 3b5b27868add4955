//! The data sets, their packing and their tokenizer.

use std::path::PathBuf;

use serde_json::Value;

use crate::reader::{Bounds, Reader};
use crate::tokenizer::{Kind, Lacking};
use crate::{Data, DataSet, DataSets, Error, Packing, Survey, Tokenizer, paths};

const BY_DOCUMENTS: &str = "weight_by_num_documents";
const TRAIN_PATHS: &str = "train_data_paths";
const VALID_PATHS: &str = "valid_data_paths";
const PACKINGS: [(&str, Packing); 4] = [
    ("packed", Packing::Packed),
    ("pack_until_overflow", Packing::UntilOverflow),
    ("unpacked", Packing::Unpacked),
    ("auto", Packing::Auto),
];

pub(super) fn read(keys: &mut Reader) -> Result<Data, Error> {
    let (sets, valid_paths) = sets(keys)?;
    let divides = !keys.config.is_set(&list_key(keys, "train")) && valid_paths.is_empty();
    let (shuffles_split, split_limit) = keys.effective_if(divides, |keys| {
        Ok::<_, Error>((keys.flag("split_shuffle")?, keys.size("split_limit")?))
    })?;
    let expected = "a field's name, or a prompt's and a completion's with a comma between them";
    let fields = keys.parse("data_fields", expected, Value::as_str)?.map(str::to_owned);
    let prompt_template = keys.parse("prompt_template", "text", Value::as_str)?.map(str::to_owned);
    let chat_template = keys.path("chat_template")?;
    let packing = keys.choice("pack_impl", &PACKINGS)?.unwrap_or(Packing::Packed);
    let Survey { must_chop, order_bytes, fullest, .. } = keys.config.survey;
    let allow_chopped = keys.switch("allow_chopped")?;
    let allow_chopped = must_chop.then_some(true).or(allow_chopped);
    let allow_changed = keys.flag("allow_changed_data")?;
    let mask_after_eod = keys.flag("eod_mask_loss")?;
    let files = keys.config.files();
    match (sets, tokenizer(keys)?) {
        (Some(sets), Some(tokenizer)) => Ok(Data {
            sets,
            valid_paths,
            shuffles_split,
            split_limit,
            fields,
            prompt_template,
            chat_template,
            packing,
            allow_chopped,
            allow_changed,
            order_bytes,
            fullest,
            mask_after_eod,
            tokenizer,
        }),
        (Some(_), None) => Err(Error::NoTokenizer { files }),
        (None, Some(_)) => Err(Error::Missing(format!(
            "no data in {files}: pass --data (text, JSON Lines or a .bin/.idx prefix), \
             or set `data_path`"
        ))),
        (None, None) => Err(Error::Missing(format!(
            "no data and no tokenizer in {files}: pass --data (text, JSON Lines or a .bin/.idx \
             prefix) and --tokenizer (a hub name, a tokenizer.json or `bytes`), \
             or set `data_path` and `vocab_file`"
        ))),
    }
}

/// With the validation data that stands beside `data_path`, if any does.
fn sets(keys: &mut Reader) -> Result<(Option<DataSets>, Vec<PathBuf>), Error> {
    let has_lists = keys.config.is_set(&list_key(keys, "train"));
    let divides = !has_lists && !keys.config.is_set(VALID_PATHS);
    let expected = r#"up to three shares such as "969,30,1", the first above 0"#;
    let shares = keys.effective_if(divides, |keys| keys.parse("split", expected, split))?;
    let by_documents = keys.effective_if(has_lists, |keys| keys.flag(BY_DOCUMENTS))? && has_lists;
    let alpha = keys.effective_if(by_documents, |keys| {
        keys.number("weighted_sampler_alpha", Bounds::NonNegative)
    })?;
    let mut list = |part| list(keys, part, by_documents);
    let lists = [list("train")?, list("valid")?, list("test")?];

    let one = paths(keys, "data_path")?;
    let [train, test] = ["train", "test"].map(|part| list_key(keys, part));
    let listed =
        [&*train, &test, "pos_valid_data_paths", "valid_data_weights", "valid_label_data_paths"];
    let Some(listed) = listed.into_iter().find(|key| keys.config.is_set(key)) else {
        let shares = if divides { shares.unwrap_or([969.0, 30.0, 1.0]) } else { [1.0, 0.0, 0.0] };
        let valid_paths = lists[1].iter().map(|set| set.path.clone()).collect();
        return Ok((one.map(|paths| DataSets::Split { paths, shares }), valid_paths));
    };
    if one.is_some() {
        let problem = format!(
            "cannot be combined with {}; name the training data in `{TRAIN_PATHS}` alone",
            keys.config.origin("data_path")
        );
        return Err(keys.error(listed, problem));
    }
    if !has_lists {
        return Err(keys.missing(TRAIN_PATHS));
    }
    let is_weighted = by_documents || lists[0].iter().any(|set| set.weight != lists[0][0].weight);
    if is_weighted && keys.config.is_set("train_epochs") && !keys.config.is_auto("train_epochs") {
        let key = if by_documents { BY_DOCUMENTS } else { "train_data_weights" };
        let problem =
            "an epoch has each sample once, so weights need `train_iters`, not `train_epochs`";
        return Err(keys.error(key, problem));
    }
    let alpha = by_documents.then(|| alpha.unwrap_or(1.0));
    Ok((Some(DataSets::Lists { lists, alpha }), Vec::new()))
}

/// The key that lists the data sets of `part`: for pairs, that of the chosen answers.
fn list_key(keys: &Reader, part: &str) -> String {
    let chosen = format!("pos_{part}_data_paths");
    if keys.config.is_set(&chosen) { chosen } else { format!("{part}_data_paths") }
}

/// The data sets of one `part`: `train`, `valid` or `test`.
fn list(keys: &mut Reader, part: &str, by_documents: bool) -> Result<Vec<DataSet>, Error> {
    let [plain, chosen, rejected] =
        ["", "pos_", "neg_"].map(|side| files(keys, &format!("{side}{part}")));
    let (plain, chosen, rejected, key) = (plain?, chosen?, rejected?, list_key(keys, part));
    if !plain.is_empty() && !chosen.is_empty() {
        let other = format!("{part}_data_paths");
        return Err(keys.conflict(&key, "cannot be combined with other data", &other));
    }
    let [pos, neg] = ["pos", "neg"].map(|side| format!("{side}_{part}_data_paths"));
    check_count(keys, &neg, rejected.len(), &pos, chosen.len())?;
    let weights_key = format!("{part}_data_weights");
    let weights = keys.effective_if(!by_documents, |keys| {
        keys.numbers(&weights_key, "weights that are not all 0", Bounds::NonNegative, |weights| {
            weights.iter().any(|&weight| weight > 0.0).then(|| weights.to_vec())
        })
    })?;
    if let Some(weights) = &weights {
        check_count(keys, &weights_key, weights.len(), &key, plain.len() + chosen.len())?;
    }
    let set = |(at, (path, labels)): (usize, _)| DataSet {
        path,
        labels,
        rejected: rejected.get(at).cloned(),
        weight: weights.as_ref().map_or(1.0, |weights| weights[at]),
    };
    Ok(plain.into_iter().chain(chosen).enumerate().map(set).collect())
}

/// Each path that the keys with this `prefix` list, and its labels.
fn files(keys: &mut Reader, prefix: &str) -> Result<Vec<(PathBuf, Option<PathBuf>)>, Error> {
    let [paths_key, labels_key] =
        ["data_paths", "label_data_paths"].map(|key| format!("{prefix}_{key}"));
    let (labels, paths) = (paths(keys, &labels_key)?, paths(keys, &paths_key)?.unwrap_or_default());
    if let Some(labels) = &labels {
        check_count(keys, &labels_key, labels.len(), &paths_key, paths.len())?;
    }
    let mut labels = labels.into_iter().flatten();
    Ok(paths.into_iter().map(|path| (path, labels.next())).collect())
}

fn check_count(
    keys: &Reader,
    key: &str,
    count: usize,
    other: &str,
    expected: usize,
) -> Result<(), Error> {
    if count == expected {
        return Ok(());
    }
    Err(keys
        .error(key, format!("lists {count}, but {} lists {expected}", keys.config.origin(other))))
}

fn paths(keys: &mut Reader, key: &str) -> Result<Option<Vec<PathBuf>>, Error> {
    keys.convert(key, |value| match value.as_array() {
        Some(items) if items.is_empty() => {
            Err("expected a path, or a list of one or more, found []".to_owned())
        }
        Some(items) => items.iter().map(paths::from_value).collect(),
        None => Ok(vec![paths::from_value(value)?]),
    })
}

fn split(value: &Value) -> Option<[f64; 3]> {
    let text = match value {
        Value::String(text) => text.clone(),
        // `--set split=100` arrives as a number.
        Value::Number(number) => number.to_string(),
        _ => return None,
    };
    let separator = if text.contains(',') { ',' } else { '/' };
    let mut shares = [0.0; 3];
    for (index, part) in text.split(separator).enumerate() {
        *shares.get_mut(index)? = part.trim().parse().ok().filter(|&share| share >= 0.0)?;
    }
    (shares[0] > 0.0 && shares.iter().sum::<f64>().is_finite()).then_some(shares)
}

pub(super) fn tokenizer(keys: &mut Reader) -> Result<Option<Tokenizer>, Error> {
    let kind = keys.choice("tokenizer_type", &Kind::names())?.unwrap_or_default();
    let vocab = keys.effective_if(kind != Kind::Bytes, |keys| keys.path("vocab_file"))?;
    let merges = keys.effective_if(kind == Kind::Gpt2, |keys| keys.path("merge_file"))?;
    match kind.with_files(vocab, merges) {
        Ok(tokenizer) => Ok(Some(tokenizer)),
        Err(Lacking::Vocab) => Ok(None),
        Err(Lacking::Merges) => Err(keys.error(
            "vocab_file",
            "GPT2BPETokenizer needs `merge_file` too; for a tokenizer.json, \
             set `tokenizer_type` to HFTokenizer",
        )),
    }
}
