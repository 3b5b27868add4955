use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

const SAMPLE: &[u8] = include_bytes!("../../../tests/fixtures/manifest-v1.json");

/// The path of every value in `value`, as JSON pointers.
fn pointers(value: &Value, path: &str) -> Vec<String> {
    let inner: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(key, value)| (key.clone(), value)).collect(),
        Value::Array(items) => items.iter().zip(0..).map(|(it, n)| (format!("{n}"), it)).collect(),
        _ => Vec::new(),
    };
    let below = inner.into_iter().flat_map(|(key, it)| pointers(it, &format!("{path}/{key}")));
    below.chain((!path.is_empty()).then(|| path.to_owned())).collect()
}

fn edited(edit: impl FnOnce(&mut Value)) -> Result<Manifest, Flaw> {
    let mut manifest: Value = serde_json::from_slice(SAMPLE).unwrap();
    manifest.as_object_mut().unwrap().shift_remove("crc32");
    edit(&mut manifest);
    Manifest::parse(&sealed(format!("{manifest:#}").strip_suffix("\n}").unwrap().as_bytes()))
}

#[test]
fn a_manifest_is_written_as_it_was_read() {
    let written = Manifest::parse(SAMPLE).unwrap().to_bytes().unwrap();
    assert_eq!(str::from_utf8(&written), str::from_utf8(SAMPLE));
}

#[test]
fn a_whole_manifest_that_makes_no_sense_is_not_taken_for_damage() {
    let checksum = json!({"bytes": 0, "crc32": 0});
    let cases = [
        ("/format_version", json!(4), "version is 4"),
        ("/files", json!({"../latest": checksum}), "\"../latest\""),
        ("/files", json!({}), MODEL),
        ("/vocab", json!(0), "`vocab`"),
        ("/batch/seq_length", json!(1 << 20), "`seq_length`"),
    ];
    for (pointer, value, words) in cases {
        let flaw = edited(|manifest| *manifest.pointer_mut(pointer).unwrap() = value).unwrap_err();
        assert!(matches!(&flaw, Flaw::Unreadable(problem) if problem.contains(words)), "{flaw:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 512,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_changed_byte_is_damage(place: Index, flip in 1..=u8::MAX) {
        let mut bytes = SAMPLE.to_vec();
        *place.get_mut(&mut bytes) ^= flip;
        prop_assert!(matches!(Manifest::parse(&bytes), Err(Flaw::Damaged(_))));
    }

    #[test]
    fn a_missing_piece_is_damage(start: Index, length: Index) {
        let start = start.index(SAMPLE.len());
        let end = start + 1 + length.index(SAMPLE.len() - start);
        for bytes in [&SAMPLE[..start], &[&SAMPLE[..start], &SAMPLE[end..]].concat()] {
            prop_assert!(matches!(Manifest::parse(bytes), Err(Flaw::Damaged(_))));
        }
    }

    #[test]
    fn an_odd_value_is_refused_or_kept(
        place: Index,
        value in select(vec![
            json!(null), json!(0), json!(1), json!(-1), json!(u64::MAX), json!(1e308), json!(0.5),
            json!(""), json!("../x"), json!([]), json!({}), json!(true),
        ]),
    ) {
        let read = edited(|manifest| {
            let mut all = pointers(manifest, "");
            // The optimizer's list of parameters would crowd out all else.
            all.retain(|it| !it.starts_with("/optimizer/parameters/layers"));
            *manifest.pointer_mut(place.get(&all).as_str()).unwrap() = value;
        });
        match read {
            Ok(manifest) => {
                let written = manifest.to_bytes().unwrap();
                prop_assert_eq!(Manifest::parse(&written).unwrap().to_bytes().unwrap(), written);
            }
            Err(flaw) => prop_assert!(matches!(flaw, Flaw::Unreadable(_)), "{flaw:?}"),
        }
    }
}
