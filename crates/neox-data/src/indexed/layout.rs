//! The bytes of a `.bin`/`.idx` pair.
//!
//! The `.bin` is bare token ids. The `.idx` is a [`Header`], then each document's length in tokens
//! (`i32`), each document's byte offset (`i64`), and an array of `i64` that training never uses.
//! All is little-endian and unaligned.

use std::path::{Path, PathBuf};

use crate::files::with_suffix;

const MAGIC: &[u8; 9] = b"MMIDIDX\0\0";
/// Starts the index of upstream's `lazy` and `cached` formats.
const LEGACY_MAGIC: &[u8] = b"TNTIDX\0\0";
const VERSION: u64 = 1;
pub(super) const HEADER_LEN: usize = 34;
/// The label of a token that is not trained on.
pub(crate) const IGNORED_LABEL: i64 = -100;

/// The `.bin` and the `.idx` of a prefix.
pub(super) fn pair_paths(prefix: &Path) -> [PathBuf; 2] {
    [".bin", ".idx"].map(|suffix| with_suffix(prefix, suffix))
}

/// The `N` bytes at `offset`.
fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|i| bytes[offset + i])
}

/// How a token id is stored. The discriminant is its code in the header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum IdType {
    U8 = 1,
    I8 = 2,
    I16 = 3,
    I32 = 4,
    I64 = 5,
    U16 = 8,
}

impl IdType {
    fn from_code(code: u8) -> Result<Self, String> {
        let all = [Self::U8, Self::I8, Self::I16, Self::I32, Self::I64, Self::U16];
        all.into_iter().find(|&id_type| id_type as u8 == code).ok_or_else(|| match code {
            6 | 7 => "the data are floating-point numbers, not token ids".into(),
            _ => format!("the data type code {code} is unknown"),
        })
    }

    pub(super) fn width(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 => 2,
            Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// The ids that are `stored` back to back.
    pub(super) fn decode(self, stored: &[u8]) -> Vec<i64> {
        let id = |bytes: &[u8]| match self {
            Self::U8 => bytes[0].into(),
            Self::I8 => bytes[0].cast_signed().into(),
            Self::U16 => u16::from_le_bytes(bytes_at(bytes, 0)).into(),
            Self::I16 => i16::from_le_bytes(bytes_at(bytes, 0)).into(),
            Self::I32 => i32::from_le_bytes(bytes_at(bytes, 0)).into(),
            Self::I64 => i64::from_le_bytes(bytes_at(bytes, 0)),
        };
        stored.chunks_exact(self.width()).map(id).collect()
    }
}

/// The start of an `.idx`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub id_type: IdType,
    pub documents: u64,
}

impl Header {
    /// Reads the start of an `index` of `found` bytes, and checks that the arrays it claims are there.
    pub(super) fn parse(index: &[u8], found: u64) -> Result<Self, String> {
        if index.starts_with(LEGACY_MAGIC) {
            return Err("this is the older `lazy` or `cached` format; \
                        preprocess the text again to get the `mmap` format"
                .into());
        }
        if !MAGIC.starts_with(&index[..index.len().min(MAGIC.len())]) {
            return Err("this is not a GPT-NeoX index: it does not start with MMIDIDX".into());
        }
        if index.len() < HEADER_LEN {
            return Err(format!("truncated: {found} bytes are less than a header"));
        }
        let number = |offset| u64::from_le_bytes(bytes_at(index, offset));
        let (version, documents, boundaries) = (number(9), number(18), number(26));
        if version != VERSION {
            return Err(format!("the index has version {version}, and only {VERSION} is known"));
        }
        let id_type = IdType::from_code(index[17])?;
        let needed = HEADER_LEN as u128 + 12 * u128::from(documents) + 8 * u128::from(boundaries);
        if needed != found.into() {
            let fault = if needed > found.into() { "truncated" } else { "damaged" };
            return Err(format!(
                "{fault}: its {documents} documents take {needed} bytes, but the file has {found}"
            ));
        }
        Ok(Self { id_type, documents })
    }

    pub(super) fn to_bytes(self) -> Vec<u8> {
        [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &[self.id_type as u8],
            &self.documents.to_le_bytes(),
            &(self.documents + 1).to_le_bytes(),
        ]
        .concat()
    }
}
