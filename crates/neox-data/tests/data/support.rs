//! Scratch files, and a writer of the data format that shares nothing with the crate's.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use neox_data::{Corpus, Fields, Result, Tokenizer};
use tempfile::TempDir;

/// The code and the width in bytes of an id type.
pub type IdType = (u8, usize);
pub const U16: IdType = (8, 2);
pub const I32: IdType = (4, 4);

/// A folder that is removed after the test.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self.path(name)
    }

    /// Writes `<name>.bin` and `<name>.idx`, and gives their prefix.
    pub fn pair(&self, name: &str, id_type: IdType, documents: &[Vec<i64>]) -> PathBuf {
        let ids = documents.iter().flatten();
        let data: Vec<u8> = ids.flat_map(|id| id.to_le_bytes()[..id_type.1].to_vec()).collect();
        let lengths: Vec<_> = documents.iter().map(|document| document.len() as i32).collect();
        self.write(&format!("{name}.bin"), data);
        self.write(&format!("{name}.idx"), index(id_type, &lengths));
        self.path(name)
    }

    /// Loads its files or folders with the byte tokenizer, through a cache of its own.
    pub fn load(&self, names: &[&str], fields: &Fields) -> Result<Corpus> {
        let paths: Vec<_> = names.iter().map(|name| self.path(name)).collect();
        Corpus::load(&paths, fields, &Tokenizer::bytes(), Some(&self.path("cache")))
    }

    /// The sorted names in one of its folders.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

/// An `.idx` for documents of these lengths.
pub fn index((code, width): IdType, lengths: &[i32]) -> Vec<u8> {
    let count = lengths.len() as i64;
    let mut bytes = b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0".to_vec();
    bytes.push(code);
    bytes.extend([count, count + 1].into_iter().flat_map(i64::to_le_bytes));
    bytes.extend(lengths.iter().flat_map(|length| length.to_le_bytes()));
    let mut offset = 0_i64;
    for &length in lengths {
        bytes.extend(offset.to_le_bytes());
        offset += i64::from(length) * width as i64;
    }
    bytes.extend((0..=count).flat_map(i64::to_le_bytes));
    bytes
}

pub fn documents(corpus: &Corpus) -> Vec<Vec<u32>> {
    (0..corpus.documents()).map(|index| corpus.document(index).unwrap()).collect()
}

/// The documents of a corpus made with the byte tokenizer.
pub fn texts(corpus: &Corpus) -> Vec<String> {
    let text = |ids: Vec<u32>| String::from_utf8(ids.iter().map(|&id| id as u8).collect()).unwrap();
    documents(corpus).into_iter().map(text).collect()
}

/// Loads one file, by the `fields` that a user would type or by the usual ones.
pub fn load(name: &str, content: impl AsRef<[u8]>, fields: &str) -> Result<Corpus> {
    let scratch = Scratch::new();
    scratch.write(name, content);
    scratch.load(&[name], &if fields.is_empty() { Fields::default() } else { fields.parse()? })
}

/// The whole corpus as text, with `_` for each target that is not counted.
pub fn trained_on(corpus: &Corpus) -> String {
    let window = corpus.windows(1000, 512).unwrap().next().unwrap().unwrap();
    let targets = window.tokens[1..].iter().zip(window.counted);
    targets.map(|(&id, counted)| if counted { id as u8 as char } else { '_' }).collect()
}

/// Each document as text, with the counted parts in brackets.
pub fn marked(corpus: &Corpus, tokenizer: &Tokenizer) -> Vec<String> {
    let alone = |at| corpus.examples(at..at + 1, 4096, 512).next().unwrap().unwrap();
    (0..corpus.documents()).map(|at| alone(at).marked(tokenizer).unwrap().concat()).collect()
}

pub fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures").join(name)).unwrap()
}

pub fn read_json(path: &Path) -> serde_json::Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, phrases: &[&str]) {
    let message = result.unwrap_err().to_string();
    for phrase in phrases {
        assert!(message.contains(phrase), "{phrase:?} is not in: {message}");
    }
}
