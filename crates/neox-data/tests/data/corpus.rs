use std::fs;

use neox_data::{Corpus, Error, Fields, Hub, Samples, Tokenizer};

use crate::support::{Scratch, U16, assert_refused, documents, index};

fn three_documents(scratch: &Scratch) -> std::path::PathBuf {
    scratch.pair("c", U16, &[vec![1, 2, 3], vec![], vec![4, 5]])
}

#[test]
fn the_public_types_cross_threads() {
    fn shareable<T: Send + Sync + 'static>() {}
    shareable::<(Corpus, Error, Fields, Hub, Samples, Tokenizer)>();
}

#[test]
fn every_integer_type_is_read_up_to_its_largest_id() {
    let scratch = Scratch::new();
    for (id_type, largest) in [
        ((1, 1), 255),
        ((2, 1), 127),
        ((3, 2), 32_767),
        ((4, 4), 2_147_483_647),
        ((5, 8), u32::MAX),
        (U16, 65_535),
    ] {
        let prefix = scratch.pair("c", id_type, &[vec![1, largest.into()], vec![], vec![7]]);
        let corpus = Corpus::open(&prefix).unwrap();
        assert_eq!(documents(&corpus), [vec![1, largest], vec![], vec![7]]);
        assert_eq!(corpus.tokens(), 3);
        assert_refused(corpus.document(3), &["no document 3"]);
    }
}

#[test]
fn an_id_that_no_tokenizer_gives_does_not_wrap() {
    let scratch = Scratch::new();
    for (id_type, id) in [((2, 1), -1), ((3, 2), -2), ((4, 4), -100), ((5, 8), 1 << 32)] {
        let corpus = Corpus::open(&scratch.pair("c", id_type, &[vec![id]])).unwrap();
        assert_refused(corpus.document(0), &["c.bin", &format!("token id {id},")]);
    }
}

#[test]
fn a_prefix_may_hold_a_dot_or_be_typed_as_either_file() {
    let scratch = Scratch::new();
    scratch.pair("pile é.v2", U16, &[vec![9]]);
    for name in ["pile é.v2", "pile é.v2.bin", "pile é.v2.idx"] {
        let corpus = scratch.load(&[name], &Fields::default());
        assert_eq!(documents(&corpus.unwrap()), [[9]]);
    }
}

// Elsewhere the file would not be sparse.
#[cfg(unix)]
#[test]
fn a_file_over_4_gib_is_read_at_its_end() {
    use std::os::unix::fs::FileExt;

    let scratch = Scratch::new();
    scratch.write("big.idx", index(U16, &[i32::MAX, 1000, 2]));
    let before_last = i32::MAX as u64 + 1000;
    let data = fs::File::create(scratch.path("big.bin")).unwrap();
    data.write_all_at(&[1, 2, 3, 4], 2 * before_last).unwrap();

    let corpus = std::sync::Arc::new(Corpus::open(&scratch.path("big")).unwrap());
    assert_eq!(corpus.tokens(), before_last + 2);
    assert_eq!(corpus.document(2).unwrap(), [0x0201, 0x0403]);
    let last_window = corpus.windows(1, 2000).unwrap().nth_back(0).unwrap();
    assert_eq!(last_window.unwrap().tokens, [0x0201, 0x0403]);
    let order = neox_data::SampleOrder::packed(1, 1, 1, 2000);
    assert_eq!(Samples::new(corpus, 2..3, order).unwrap().get(0).unwrap().tokens, [0x0201, 0x0403]);
}

#[test]
fn an_index_of_another_format_or_a_damaged_one_is_named_with_its_cause() {
    let scratch = Scratch::new();
    let prefix = three_documents(&scratch);
    let whole = fs::read(scratch.path("c.idx")).unwrap();
    let cases: [(usize, &[u8], &str); 8] = [
        (0, b"TNTIDX\0\0", "`lazy` or `cached`"),
        (0, b"PK", "not a GPT-NeoX index"),
        (9, &[2], "version 2"),
        (17, &[6], "floating-point"),
        (17, &[42], "code 42"),
        (18, &[0xff; 16], "truncated"),
        (34, &[0xff; 4], "document 0 has a negative length"),
        (54, &[4], "document 1 starts at byte 4"),
    ];
    for (offset, patch, cause) in cases {
        let mut damaged = whole.clone();
        damaged[offset..offset + patch.len()].copy_from_slice(patch);
        scratch.write("c.idx", damaged);
        assert_refused(Corpus::open(&prefix), &["c.idx", cause]);
    }
}

#[test]
fn either_file_cut_at_any_byte_is_called_truncated() {
    let scratch = Scratch::new();
    for name in ["c.idx", "c.bin"] {
        let prefix = three_documents(&scratch);
        let whole = fs::read(scratch.path(name)).unwrap();
        for length in 0..whole.len() {
            scratch.write(name, &whole[..length]);
            assert_refused(Corpus::open(&prefix), &[&format!("{name}: truncated")]);
        }
    }
}

#[test]
fn data_that_is_cut_while_it_is_open_is_an_error() {
    let scratch = Scratch::new();
    let corpus = Corpus::open(&three_documents(&scratch)).unwrap();
    scratch.write("c.bin", [1, 0, 2, 0, 3, 0, 4, 0]);
    assert_eq!(corpus.document(0).unwrap(), [1, 2, 3]);
    assert_refused(corpus.document(2), &["c.bin", "cut short"]);
}

#[test]
fn no_flipped_bit_in_what_the_index_is_read_for_goes_unnoticed() {
    let scratch = Scratch::new();
    let prefix = three_documents(&scratch);
    let whole = fs::read(scratch.path("c.idx")).unwrap();
    for bit in 0..8 * (34 + 12 * 3) {
        let mut damaged = whole.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        scratch.write("c.idx", damaged);
        assert_refused(Corpus::open(&prefix), &["c.idx"]);
    }
}

#[test]
fn the_data_of_another_pair_is_refused() {
    let scratch = Scratch::new();
    let prefix = three_documents(&scratch);
    scratch.write("c.bin", [0; 12]);
    assert_refused(Corpus::open(&prefix), &["c.bin: too long", "describes 10 bytes"]);
}

#[test]
fn what_is_missing_is_named() {
    let scratch = Scratch::new();
    let open = |name| scratch.load(&[name], &Fields::default());
    scratch.pair("c_text_document", U16, &[vec![1]]);
    assert_refused(open("c"), &["no such file", "did you mean", "c_text_document?"]);
    fs::remove_file(scratch.path("c_text_document.bin")).unwrap();
    assert_refused(open("c_text_document"), &["cannot read", "c_text_document.bin"]);
}

#[test]
fn the_fingerprint_follows_tokens_and_boundaries_but_not_the_name() {
    let scratch = Scratch::new();
    let of = |name, documents: &[Vec<i64>]| {
        Corpus::open(&scratch.pair(name, U16, documents)).unwrap().fingerprint()
    };
    let original = of("a", &[vec![1, 2], vec![3]]);
    assert_eq!(original, of("b", &[vec![1, 2], vec![3]]));
    // Checkpoints hold it. This is SHA-256 of each file after its length, the index first.
    assert_eq!(original, "27fcd8627acde54bffb5772cf826766a42152207707ef8170f5cc8563febb8c5");
    assert_ne!(original, of("c", &[vec![1, 2], vec![4]]));
    assert_ne!(original, of("d", &[vec![1], vec![2, 3]]));
}
