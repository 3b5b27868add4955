//! What holds of any pair at all. The property tests and the fuzzer both check it.

use std::fs;
use std::sync::Arc;

use neox_data::{Corpus, MicroBatches, Overlong, Packing, SampleOrder, Samples};

/// Opens the pair, which must give what [`parse`] gives, and says whether it is well formed.
pub fn check(index: &[u8], data: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("any");
    fs::write(prefix.with_extension("idx"), index).unwrap();
    fs::write(prefix.with_extension("bin"), data).unwrap();
    match (Corpus::open(&prefix), parse(index, data)) {
        (Ok(corpus), Some(documents)) => assert_holds(corpus, &documents),
        (Err(error), None) => {
            assert!(error.to_string().contains("any.idx"), "{error}");
            return false;
        }
        (opened, parsed) => panic!("opened as {opened:?}, but parsed as {parsed:?}"),
    }
    true
}

/// The documents of a well-formed pair, read by the manual's table.
fn parse(index: &[u8], mut data: &[u8]) -> Option<Vec<Vec<i128>>> {
    let (&code, rest) = index.strip_prefix(b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0")?.split_first()?;
    let width = *[0, 1, 1, 2, 4, 8, 0, 0, 2].get(usize::from(code)).filter(|&&width| width > 0)?;
    let (counts, arrays) = rest.split_at_checked(16)?;
    let [count, boundaries] = [&counts[..8], &counts[8..]].map(|bytes| number(bytes, false));
    if arrays.len() as i128 != 12 * count + 8 * boundaries {
        return None;
    }
    let (lengths, offsets) = arrays.split_at(4 * count as usize);
    let (size, mut documents) = (data.len(), Vec::new());
    for (length, offset) in lengths.chunks(4).zip(offsets.chunks(8)) {
        if number(offset, true) != (size - data.len()) as i128 {
            return None;
        }
        let bytes;
        (bytes, data) =
            data.split_at_checked(usize::try_from(number(length, true)).ok()? * width)?;
        documents.push(bytes.chunks(width).map(|id| number(id, !matches!(code, 1 | 8))).collect());
    }
    data.is_empty().then_some(documents)
}

fn number(bytes: &[u8], signed: bool) -> i128 {
    let sign = -i128::from(signed && bytes[bytes.len() - 1] >= 0x80);
    bytes.iter().rfold(sign, |high, &byte| high << 8 | i128::from(byte))
}

fn assert_holds(corpus: Corpus, documents: &[Vec<i128>]) {
    let as_ids = |numbers: &[i128]| -> Option<Vec<u32>> {
        numbers.iter().map(|&number| number.try_into().ok()).collect()
    };
    let joined = documents.concat();
    assert_eq!((corpus.documents(), corpus.tokens()), (documents.len(), joined.len() as u64));
    for (index, document) in documents.iter().enumerate() {
        assert_eq!(corpus.document(index).ok(), as_ids(document));
    }
    for (index, window) in corpus.windows(3, usize::MAX).unwrap().enumerate() {
        let expected = as_ids(&joined[3 * index..joined.len().min(3 * index + 4)]);
        assert_eq!(window.ok().map(|window| window.tokens), expected);
    }

    let corpus = Arc::new(corpus);
    for packing in [Packing::Packed, Packing::UntilOverflow, Packing::Unpacked] {
        let stream = SampleOrder::packed(4, 3, 1, usize::MAX);
        let order = SampleOrder { packing, overlong: Overlong::Cut, ..stream };
        let samples = Samples::new(corpus.clone(), 0..documents.len(), order);
        let has_a_sample = match packing {
            Packing::Packed => joined.len() >= 4,
            _ => documents.iter().any(|document| document.len() > 1),
        };
        assert_eq!(samples.is_ok(), has_a_sample, "{packing:?}");
        match samples.map(|samples| MicroBatches::new(samples, 4, 1).unwrap().get(0)) {
            Ok(Ok(batch)) if packing == Packing::Packed => assert_eq!(batch.tokens.len(), 16),
            Ok(Ok(batch)) => assert!(batch.tokens.len() <= 16 && batch.counted.contains(&true)),
            Ok(Err(error)) => assert!(as_ids(&joined).is_none(), "{error}"),
            Err(error) => assert!(error.is_bad_input(), "{error}"),
        }
    }
}
