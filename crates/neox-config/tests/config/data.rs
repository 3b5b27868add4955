use neox_config::{DataSet, DataSets, Error, Packing, Run, Sources};

use crate::{assert_error, flags, resolve, run_with};

/// A run whose data the `lines` name.
fn listed(lines: &str) -> Result<Run, Error> {
    resolve(lines, &Sources { data: Vec::new(), ..flags("") })
}

#[test]
fn a_split_is_padded_with_zeros() {
    for (set, shares) in [("split=8/1.5", [8.0, 1.5, 0.0]), ("split=100", [100.0, 0.0, 0.0])] {
        let paths = vec!["corpus.txt".into()];
        assert_eq!(run_with(set).data.sets, DataSets::Split { paths, shares });
    }
}

#[test]
fn lists_pair_each_path_with_its_labels_and_weight() {
    let lines = "train-data-paths: [a, b]\ntrain_data_weights: [1., 2]\n\
                 train_label_data_paths: [la, lb]\nvalid_data_paths: [c]\nsplit: 8,1,1";
    let run = listed(lines).unwrap();
    let set = |path: &str, labels: Option<&str>, weight| DataSet {
        path: path.into(),
        labels: labels.map(Into::into),
        rejected: None,
        weight,
    };
    let train = vec![set("a", Some("la"), 1.0), set("b", Some("lb"), 2.0)];
    let lists = [train, vec![set("c", None, 1.0)], vec![]];
    assert_eq!(run.data.sets, DataSets::Lists { lists, alpha: None });
    assert_eq!(run.notes, ["keys without effect on this run: split"]);
}

#[test]
fn weights_by_documents_replace_the_listed_ones() {
    let lines = "train_data_paths: [a]\ntrain_data_weights: [3]\n\
                 weight_by_num_documents: true\nweighted_sampler_alpha: 0.3";
    let run = listed(lines).unwrap();
    assert!(matches!(run.data.sets, DataSets::Lists { alpha: Some(0.3), .. }));
    assert_eq!(run.notes, ["keys without effect on this run: train_data_weights"]);
}

#[test]
fn lists_that_do_not_fit_together_are_refused_by_key() {
    for (lines, parts) in [
        ("train_data_paths: []", ["`train_data_paths`", "one or more"]),
        ("test_data_paths: [a]", ["`train_data_paths`", "is needed"]),
        ("data_path: a\ntest_data_paths: [a]", ["`test_data_paths`", "`data_path`"]),
        ("data_path: a\ntrain_label_data_paths: [b]", ["`train_label_data_paths`", "lists 0"]),
        ("train_data_paths: [a]\ntrain_data_weights: [1, 2]", ["lists 2", "lists 1"]),
        ("train_data_paths: [a]\ntrain_data_weights: [0]", ["`train_data_weights`", "not all 0"]),
        ("train_data_paths: [a]\ntrain_data_weights: [-1]", ["`train_data_weights`", "least 0"]),
    ] {
        assert_error(listed(lines), &parts);
    }
}

#[test]
fn chopping_is_allowed_by_default_and_idle_when_packed() {
    let data = run_with("pack_impl=unpacked").data;
    assert_eq!((data.packing, data.allow_chopped), (Packing::Unpacked, None));
    let data = run_with("pack_impl=pack_until_overflow allow_chopped=false").data;
    assert_eq!((data.packing, data.allow_chopped), (Packing::UntilOverflow, Some(false)));
}
