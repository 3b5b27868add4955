use std::fs;
use std::path::Path;

use neox_data::{Corpus, Fields, Tokenizer, split};

use crate::support::{Scratch, assert_refused, documents, texts};
use crate::tokenizer::tiny_gpt2;

fn open(scratch: &Scratch, path: &Path) -> neox_data::Result<Corpus> {
    scratch.load(&[path.to_str().unwrap()], &Fields::default())
}

#[test]
fn text_is_tokenised_once_whatever_it_is_called() {
    let scratch = Scratch::new();
    let first = open(&scratch, &scratch.write("a.jsonl", r#"{"text": "hi"}"#)).unwrap();
    assert_eq!(texts(&first), ["hi\0"]);
    // Only a reader of the cache can see this change.
    let data = first.prefix().with_extension("bin");
    drop(first);
    fs::write(data, b"h\0o\0\0\0").unwrap();
    let second = open(&scratch, &scratch.write("b.jsonl", r#"{"text": "hi"}"#)).unwrap();
    assert_eq!(texts(&second), ["ho\0"]);
    assert_eq!(scratch.list(""), ["a.jsonl", "b.jsonl", "cache"]);
}

#[test]
fn an_edit_that_keeps_size_and_time_is_noticed() {
    let scratch = Scratch::new();
    let path = scratch.write("a.txt", "one");
    let modified = fs::metadata(&path).unwrap().modified().unwrap();
    assert_eq!(texts(&open(&scratch, &path).unwrap()), ["one\0"]);
    scratch.write("a.txt", "two");
    fs::File::options().write(true).open(&path).unwrap().set_modified(modified).unwrap();
    assert_eq!(texts(&open(&scratch, &path).unwrap()), ["two\0"]);
}

#[test]
fn another_tokenizer_gets_its_own_entry() {
    let scratch = Scratch::new();
    let line = r#"{"text":"ab"}"#;
    let path = scratch.write("a.jsonl", line);
    assert_eq!(texts(&open(&scratch, &path).unwrap()), ["ab\0"]);
    let trained =
        Corpus::load(&[path], &Fields::default(), &tiny_gpt2(), Some(&scratch.path("cache")));
    assert_eq!(documents(&trained.unwrap()), [[4, 6]]);
}

#[test]
fn the_input_fingerprint_follows_the_files_content_alone() {
    let scratch = Scratch::new();
    let of = |name, content: &str, fields: &str, tokenizer| {
        let (paths, cache) = ([scratch.write(name, content)], scratch.path("cache"));
        let corpus = Corpus::load(&paths, &fields.parse().unwrap(), &tokenizer, Some(&cache));
        corpus.unwrap().input_fingerprint()
    };
    let line = r#"{"q": "a", "a": "b"}"#;
    let first = of("a.jsonl", line, "q", Tokenizer::bytes());
    assert_eq!(of("b.json", line, "q,a", tiny_gpt2()), first);
    assert_ne!(of("a.jsonl", &line.replace('b', "c"), "q", Tokenizer::bytes()), first);
}

#[test]
fn a_damaged_entry_is_made_again() {
    let scratch = Scratch::new();
    let path = scratch.write("a.txt", "one");
    let data = open(&scratch, &path).unwrap().prefix().with_extension("bin");
    fs::remove_file(data).unwrap();
    assert_eq!(texts(&open(&scratch, &path).unwrap()), ["one\0"]);
}

#[test]
fn a_failure_leaves_no_entry() {
    let scratch = Scratch::new();
    assert_refused(
        open(&scratch, &scratch.write("a.jsonl", "{\"text\": \"a\"}\n{")),
        &["a.jsonl, line 2"],
    );
    assert!(scratch.list("cache/tokenized").is_empty());
}

#[test]
fn runs_that_start_together_share_one_entry() {
    let scratch = Scratch::new();
    let path = scratch.write("a.txt", "word ".repeat(2000));
    let fingerprints: Vec<_> = std::thread::scope(|scope| {
        let runs = [(); 4].map(|()| scope.spawn(|| open(&scratch, &path).unwrap().fingerprint()));
        runs.map(|run| run.join().unwrap()).into()
    });
    assert_eq!(fingerprints, vec![open(&scratch, &path).unwrap().fingerprint(); 4]);
    assert_eq!(scratch.list("cache/tokenized").len(), 1);
}

#[test]
fn plain_text_of_any_shape_fills_the_usual_split_and_loses_nothing() {
    for unit in ["A line.\nAnd its paragraph.\n\n", "One line.\n", "words ", "語"] {
        let scratch = Scratch::new();
        let text = unit.repeat(300_000 / unit.len());
        let corpus = open(&scratch, &scratch.write("book", &text)).unwrap();
        let parts = split(corpus.documents(), [969.0, 30.0, 1.0]);
        assert!(parts.iter().all(|part| !part.is_empty()), "{unit:?}: {parts:?}");
        let pieces = texts(&corpus);
        let joined: String = pieces.iter().map(|piece| piece.strip_suffix('\0').unwrap()).collect();
        assert!(joined == text, "{unit:?}");
    }
}
