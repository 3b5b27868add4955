//! What comes with a pair that `preprocess` wrote, and what it will not replace.

use std::fs;

use neox_data::{Corpus, Fields, Inputs, Preprocess, Result, Split, Tokenizer, Written};

use crate::support::{I32, Scratch, U16, assert_refused, texts, trained_on};
use crate::tokenizer::tiny_gpt2;

const PAIR: &str = "c_text_document";
const PROMPTED: &str = r#"{"prompt": "ab", "completion": "ba"}"#;
const JOINED: &str = r#"{"text": "abba"}"#;

fn preprocess(scratch: &Scratch, records: &str, overwrite: bool) -> Result<Written> {
    let (inputs, output_prefix) = (vec![scratch.write("a.jsonl", records)], scratch.path("c"));
    Preprocess { inputs, output_prefix, append_eod: true, overwrite, ..Preprocess::default() }
        .run(&Tokenizer::bytes())
}

fn load(scratch: &Scratch) -> Result<Corpus> {
    scratch.load(&[PAIR], &Fields::default())
}

#[test]
fn a_pair_comes_with_its_labels_and_not_with_those_of_earlier_input() {
    let scratch = Scratch::new();
    preprocess(&scratch, PROMPTED, false).unwrap();
    assert_eq!(trained_on(&load(&scratch).unwrap()), "_ba\0");
    assert!(Corpus::open(&scratch.path("c_text_document.bin")).unwrap().has_labels());
    // The same tokens, so only the record can tell.
    preprocess(&scratch, JOINED, true).unwrap();
    assert_eq!(trained_on(&load(&scratch).unwrap()), "bba\0");
}

#[test]
fn lost_labels_are_refused_unless_others_are_given() {
    let scratch = Scratch::new();
    preprocess(&scratch, PROMPTED, false).unwrap();
    let other = scratch.pair("c_label_document", I32, &[vec![-100, -100, -100, 97, 0]]);
    assert_refused(load(&scratch), &[PAIR, "c_label_document", "from other input"]);
    let inputs = Inputs::list(&[scratch.path(PAIR)], &Fields::default()).unwrap().own_labels(false);
    let tokens = inputs.load(Split::Train, &Tokenizer::bytes(), None).unwrap();
    assert_eq!(trained_on(&tokens.with_labels(&other).unwrap()), "__a\0");
    for file in ["c_label_document.bin", "c_label_document.idx"] {
        fs::remove_file(scratch.path(file)).unwrap();
    }
    assert_refused(load(&scratch), &["c_label_document", "missing"]);
}

#[test]
fn labels_without_a_record_are_taken_if_they_fit_the_tokens() {
    let scratch = Scratch::new();
    // Its record is left behind by the tool that replaces the pair.
    preprocess(&scratch, JOINED, false).unwrap();
    scratch.pair(PAIR, U16, &[vec![1, 2, 0]]);
    for (labels, fit) in [(vec![-100, 2, 0], true), (vec![-100, 3, 0], false), (vec![2, 0], false)]
    {
        scratch.pair("c_label_document", I32, &[labels]);
        assert_eq!(load(&scratch).unwrap().has_labels(), fit);
    }
}

#[test]
fn a_pair_is_refused_to_another_tokenizer() {
    let scratch = Scratch::new();
    preprocess(&scratch, JOINED, false).unwrap();
    let load = || Corpus::load(&[scratch.path(PAIR)], &Fields::default(), &tiny_gpt2(), None);
    assert_refused(load(), &[PAIR, "another tokenizer"]);
    scratch.pair(PAIR, U16, &[vec![1, 6]]);
    assert_eq!(load().unwrap().document(0).unwrap(), [1, 6]);
}

#[test]
fn a_pair_is_replaced_unasked_only_by_the_same_documents() {
    let scratch = Scratch::new();
    let twice = format!("{PROMPTED}\n{PROMPTED}");
    preprocess(&scratch, &twice, false).unwrap();
    let (files, before) = (scratch.list(""), load(&scratch).unwrap().fingerprint());
    for other in [
        PROMPTED.to_owned(),
        format!("{twice}\n{PROMPTED}"),
        twice.replace("ba", "bb"),
        twice.replace("ab", "a").replace("ba", "bba"),
        format!("{JOINED}\n{JOINED}"),
    ] {
        assert_refused(preprocess(&scratch, &other, false), &["_document", "--overwrite"]);
        assert_eq!((&scratch.list(""), &load(&scratch).unwrap().fingerprint()), (&files, &before));
    }
    fs::remove_file(scratch.path("c_text_document.neox8.json")).unwrap();
    preprocess(&scratch, &twice, false).unwrap();
    assert_eq!(scratch.list(""), files);
    preprocess(&scratch, r#"{"text": "new"}"#, true).unwrap();
    assert_eq!(texts(&load(&scratch).unwrap()), ["new\0"]);

    let scratch = Scratch::new();
    let mine = scratch.write("c_text_document.bin", "not a pair");
    assert_refused(preprocess(&scratch, JOINED, false), &["--overwrite"]);
    assert_eq!(fs::read(mine).unwrap(), b"not a pair");
}

#[cfg(unix)]
#[test]
fn abandoned_drafts_are_removed_and_no_other_file() {
    let scratch = Scratch::new();
    let kept = ["d_text_document.bin.living.partial", "notes.abcdef.partial"];
    let [living, _] = kept.map(|name| fs::File::open(scratch.write(name, "")).unwrap());
    living.lock_shared().unwrap();
    scratch.write("c_text_document.idx.Ab12Cd.partial", "");
    scratch.write("e_label_document.bin.Ab12Cd.partial", "");
    preprocess(&scratch, JOINED, false).unwrap();
    let drafts = scratch.list("").into_iter().filter(|name| name.ends_with(".partial"));
    assert_eq!(drafts.collect::<Vec<_>>(), kept);
}
