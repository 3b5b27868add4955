//! The reader, on generated configs. The seed is fixed, so a failure comes back on every run.

use std::cell::Cell;

use neox_config::{Config, Sources};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{self, RngSeed, TestRunner};
use serde_json::{Map, Value, json};

use crate::{TINY, invariants};

const SHIPPED: [&str; 2] =
    [include_str!("../../configs/bnb_125M.yml"), include_str!("../../configs/demo.yml")];

/// Runs `test` on 1000 inputs, and counts those for which it returns true.
fn count<S: Strategy>(inputs: S, test: impl Fn(S::Value) -> bool) -> usize {
    let mut runner = TestRunner::new(test_runner::Config {
        cases: 1000,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..test_runner::Config::default()
    });
    let counted = Cell::new(0);
    let outcome = runner.run(&inputs, |input| {
        counted.set(counted.get() + usize::from(test(input)));
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    counted.get()
}

/// The keys that the manual lists as honoured.
fn honoured_keys() -> Vec<&'static str> {
    let manual = include_str!("../fixtures/compatibility.md");
    let section = manual.split_once("\n### Honoured").unwrap().1.split("\n#").next().unwrap();
    let rows = section.lines().filter(|line| line.starts_with('|'));
    rows.flat_map(|row| row.split('`').skip(1).step_by(2)).collect()
}

/// Values at the edges of the types that keys are read into.
fn edge() -> impl Strategy<Value = &'static str> {
    let edges = "0 1 2 3 8 -1 0.5 1.5 1e-46 1e38 1e39 1e308 .nan .inf 0.99999999 2147483647 \
                 2147483648 4294967296 9007199254740993 18446744073709551615 true false null '' \
                 [] {} [0] [0.9,0.99] [[1]] {enabled:true} log cosine rotary swiglu 4bit fp16";
    select(edges.split(' ').collect::<Vec<_>>())
}

fn tree() -> impl Strategy<Value = Map<String, Value>> {
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        prop::num::f64::NORMAL.prop_map(Value::from),
        any::<String>().prop_map(Value::from),
    ];
    let map = |values| btree_map("k[a-z_]{0,6}", values, 1..4).prop_map(Map::from_iter);
    map(scalar
        .prop_recursive(3, 16, 3, move |inner| {
            prop_oneof![
                vec(inner.clone(), 0..3).prop_map(Value::from),
                map(inner).prop_map(Value::from),
            ]
        })
        .boxed())
}

/// How a person or an editor may write a config.
#[derive(Clone, Debug)]
struct Style {
    indent: &'static str,
    newline: &'static str,
    dashes: bool,
    python: bool,
    mark: bool,
}

impl Style {
    fn any() -> impl Strategy<Value = Self> {
        let newline = select(&["\n", "\r\n", "  # note\n", "\n\n"][..]);
        (select(&[" ", "    ", "\t"][..]), newline, any::<[bool; 3]>()).prop_map(
            |(indent, newline, [dashes, python, mark])| Self {
                indent,
                newline,
                dashes,
                python,
                mark,
            },
        )
    }

    fn write(&self, keys: &Map<String, Value>) -> String {
        let mark = if self.mark { "\u{feff}" } else { "" };
        format!("{mark}{}", self.block(keys, 0))
    }

    fn block(&self, keys: &Map<String, Value>, depth: usize) -> String {
        let (indent, newline) = (self.indent.repeat(depth), self.newline);
        let entry = |(key, value): (&String, &Value)| {
            let key = if self.dashes && depth == 0 { key.replace('_', "-") } else { key.clone() };
            let value = match value {
                Value::Object(inner) => format!("{newline}{}", self.block(inner, depth + 1)),
                Value::Bool(true) if self.python => " True".to_owned(),
                Value::Bool(false) if self.python => " False".to_owned(),
                Value::Number(n) if self.python && n.is_f64() => {
                    format!(" {:e}", n.as_f64().unwrap())
                }
                other => format!(" {other}"),
            };
            format!("{indent}{key}:{value}{newline}")
        };
        keys.iter().map(entry).collect()
    }
}

#[test]
fn every_way_of_writing_keys_reads_back_as_those_keys() {
    count((tree(), Style::any()), |(keys, style)| {
        let expected = json!(keys);
        for text in [style.write(&keys), expected.to_string(), format!("{expected:#}")] {
            let config = Config::load_text("a.yml", &text, &Sources::default());
            assert_eq!(config.unwrap().to_json(), expected, "{text}");
        }
        true
    });
}

#[test]
fn any_values_of_honoured_keys_give_a_usable_run_or_a_named_error() {
    let setting =
        (select(honoured_keys()), edge()).prop_map(|(key, value)| format!("{key}={value}"));
    let runs = count(vec(setting, 1..3), |set| invariants::check(TINY, set));
    assert!((100..900).contains(&runs), "{runs} of the configs made a run");
}

#[test]
fn a_shipped_config_with_any_edit_gives_a_usable_run_or_a_named_error() {
    let insertion =
        prop_oneof!["[-:,#&*!|>'\"{}\\[\\]\t\r\n 0-9]{0,3}", ".", edge().prop_map_into()];
    let edit = (any::<Index>(), 0..8_usize, insertion);
    let runs = count((select(&SHIPPED[..]), vec(edit, 1..3)), |(text, edits)| {
        let mut text: Vec<_> = text.chars().collect();
        for (at, removed, inserted) in edits {
            let start = at.index(text.len());
            text.splice(start..text.len().min(start + removed), inserted.chars());
        }
        invariants::check(&String::from_iter(text), Vec::new())
    });
    assert!((50..900).contains(&runs), "{runs} of the configs made a run");
}
