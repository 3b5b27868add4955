//! The data set, its split and its tokenizer.

use serde_json::Value;

use crate::reader::Reader;
use crate::tokenizer::{Kind, Lacking};
use crate::{Data, Error, Tokenizer};

pub(super) fn read(keys: &mut Reader) -> Result<Data, Error> {
    let expected = r#"up to three shares such as "969,30,1", the first above 0"#;
    let split = keys.parse("split", expected, split)?.unwrap_or([969.0, 30.0, 1.0]);
    let files = keys.config.files();
    match (keys.path("data_path")?, tokenizer(keys)?) {
        (Some(path), Some(tokenizer)) => Ok(Data { path, split, tokenizer }),
        (Some(_), None) => Err(Error::NoTokenizer { files }),
        (None, Some(_)) => Err(Error::NoData { files }),
        (None, None) => Err(Error::NoDataOrTokenizer { files }),
    }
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
