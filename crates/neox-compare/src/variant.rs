//! What differs from run to run, as `--variant` and `--sweep` spell it.

use std::collections::HashSet;
use std::str::FromStr;

use serde_json::Value;

use crate::Error;
use crate::preset::{Preset, asks_for_int8, goes_beyond_presets};

const DEFAULTS: [&str; 4] = ["fp32", "fp16-32bit", "fp16-8bit", "fp16-8bit-int8"];
const UNCHANGED: &str = "as configured:";
/// More is a slip of the hand, and even checking them would take long.
const MAX_VARIANTS: usize = 1000;
/// In characters, of up to four bytes each; file systems take 255 bytes.
const LONGEST_FOLDER: usize = 60;

/// Changes to the config: `[NAME:] CHANGE, ...`, where a change is `KEY=VALUE` or a precision such
/// as `fp32` or `fp16-8bit`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variant {
    pub(crate) name: String,
    /// One that the user did not spell out goes by its run's label, once that is known.
    pub(crate) is_default: bool,
    /// The seed with which it repeats an earlier one.
    pub(crate) repeat: Option<u32>,
    preset: Option<Preset>,
    set: Vec<String>,
}

/// The values that one key takes in turn: `KEY=VALUE,VALUE,...`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sweep {
    key: String,
    values: Vec<String>,
}

impl FromStr for Variant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // After an `=`, a colon may belong to a value, as in `C:\data` or `{a: 1}`.
        let is_name = |&(name, rest): &(&str, &str)| {
            !name.contains('=') || rest.starts_with(' ') && items(name).is_ok()
        };
        let (name, changes) = match text.split_once(':').filter(is_name) {
            Some((name, changes)) => (name.trim(), changes),
            None => (text.trim(), text),
        };
        if name.is_empty() {
            return Err("expected [NAME:] CHANGE, ..., such as `fp16-8bit, seed=2`".to_owned());
        }
        let (mut preset, mut set) = (None, Vec::new());
        for change in items(changes)? {
            if change.contains('=') {
                set.push(change);
            } else if preset.replace(change.parse()?).is_some() {
                return Err(format!("`{change}` is a second precision; give it its own --variant"));
            }
        }
        Ok(Self { name: one_line(name), is_default: false, repeat: None, preset, set })
    }
}

impl FromStr for Sweep {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, values) = text.split_once('=').unwrap_or_default();
        let (key, values) = (key.trim().to_owned(), items(values)?);
        if key.is_empty() || values.is_empty() {
            return Err("expected KEY=VALUE,VALUE,...".to_owned());
        }
        Ok(Self { key, values })
    }
}

impl Variant {
    /// What the table calls it, once its run's `label` is known.
    pub(crate) fn title(&self, label: &str) -> String {
        match (self.is_default, self.repeat) {
            (false, _) => self.name.clone(),
            (true, None) => label.to_owned(),
            (true, Some(seed)) => format!("{label}, seed={seed}"),
        }
    }

    /// The `--set` flags that turn `config` into this variant.
    pub(crate) fn assignments(&self, config: &Value) -> Vec<String> {
        let preset = self.preset.iter().flat_map(|preset| preset.assignments(config));
        preset.chain(self.set.iter().cloned()).collect()
    }
}

/// The variants given, then every combination of the sweeps' values. With none given, FP32 is the
/// sweeps' baseline; with no sweep either, there are the three usual ones, and one more for a
/// `config` that asks for more than those have. They are in BF16 for a model that `takes_bf16`.
pub(crate) fn list(
    given: &[Variant],
    sweeps: &[Sweep],
    config: &Value,
    takes_bf16: bool,
) -> Result<Vec<Variant>, Error> {
    let narrow = if takes_bf16 { "bf16" } else { "fp16" };
    let default = |name: &&str| Variant {
        is_default: true,
        ..name.replace("fp16", narrow).parse().expect("a preset")
    };
    let mut variants = match (given, sweeps) {
        ([], []) if goes_beyond_presets(config) => {
            DEFAULTS[..3].iter().chain([&UNCHANGED]).map(default).collect()
        }
        ([], []) => {
            DEFAULTS[..3 + usize::from(asks_for_int8(config))].iter().map(default).collect()
        }
        ([], _) => vec![default(&DEFAULTS[0])],
        _ => given.to_vec(),
    };
    variants.extend(combinations(sweeps)?);
    let mut names = HashSet::new();
    if let Some(Variant { name, .. }) = variants.iter().find(|it| !names.insert(&it.name)) {
        return Err(Error::Input(format!("two variants are called `{name}`")));
    } else if variants.len() < 2 {
        let problem = "one variant has nothing to be compared with; put a baseline before it, \
                       such as --variant fp32";
        return Err(Error::Input(problem.to_owned()));
    }
    Ok(variants)
}

/// All `variants` with the config's `first` seed, then all with the next, and so on. The first
/// round keeps its names, so that a comparison can be given more seeds later.
pub(crate) fn with_seeds(
    variants: &[Variant],
    first: u32,
    seeds: u32,
) -> Result<Vec<Variant>, Error> {
    let sets_seed = |change: &String| change.split('=').next().map(str::trim) == Some("seed");
    let refuse = |problem| Err(Error::Input(format!("--seeds: {problem}")));
    if seeds > 1 {
        if let Some(Variant { name, .. }) = variants.iter().find(|it| it.set.iter().any(sets_seed))
        {
            return refuse(format!(
                "`{name}` sets its own seed; to choose the first, use --set seed=N"
            ));
        } else if variants.len().saturating_mul(seeds as usize) > MAX_VARIANTS {
            return refuse(format!("that makes more than {MAX_VARIANTS} runs"));
        }
    }
    let repeats = (1..seeds).map(|round| first.wrapping_add(round)).flat_map(|seed| {
        variants.iter().map(move |variant| Variant {
            name: format!("{}, seed={seed}", variant.name),
            repeat: Some(seed),
            set: [&variant.set[..], &[format!("seed={seed}")]].concat(),
            ..variant.clone()
        })
    });
    Ok(variants.iter().cloned().chain(repeats).collect())
}

fn combinations(sweeps: &[Sweep]) -> Result<Vec<Variant>, Error> {
    let unchanged =
        Variant { name: String::new(), is_default: false, repeat: None, preset: None, set: vec![] };
    let mut grid = if sweeps.is_empty() { Vec::new() } else { vec![unchanged] };
    for (place, Sweep { key, values }) in sweeps.iter().enumerate() {
        if sweeps[..place].iter().any(|earlier| earlier.key == *key) {
            return Err(Error::Input(format!("--sweep names `{key}` twice; list its values once")));
        } else if grid.len() * values.len() > MAX_VARIANTS {
            return Err(Error::Input(format!("--sweep makes more than {MAX_VARIANTS} variants")));
        }
        let short = key.strip_prefix("quantization.").unwrap_or(key);
        let with = |so_far: &Variant, value: &String| {
            let comma = if place > 0 { ", " } else { "" };
            let name = one_line(&format!("{}{comma}{short}={value}", so_far.name));
            let set = [&so_far.set[..], &[format!("{key}={value}")]].concat();
            Variant { name, set, ..so_far.clone() }
        };
        grid = grid.iter().flat_map(|it| values.iter().map(|value| with(it, value))).collect();
    }
    Ok(grid)
}

/// A folder's name for each variant: its own, in lower case and with dashes for all but letters,
/// digits and `_`. Without a dot or a slash, it can name nothing outside the comparison's folder.
pub(crate) fn folders(variants: &[Variant]) -> Vec<String> {
    let mut taken = HashSet::new();
    let folder = |Variant { name, .. }: &Variant| {
        let name: String = name.to_lowercase().chars().take(LONGEST_FOLDER).collect();
        let words = name.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        let stem = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
        let stem = if stem.is_empty() { "variant".to_owned() } else { stem };
        let numbered = (2..=usize::MAX).map(|number| format!("{stem}-{number}"));
        let mut names = [stem.clone()].into_iter().chain(numbered);
        names.find(|name| taken.insert(name.clone())).expect("the variants are few")
    };
    variants.iter().map(folder).collect()
}

/// Splits at the commas that are not inside YAML's brackets or quotes.
fn items(text: &str) -> Result<Vec<String>, String> {
    let (mut depth, mut quote) = (0, None);
    let is_border = |letter: char| {
        match (quote, letter) {
            (Some(open), _) if open == letter => quote = None,
            (None, '"' | '\'') => quote = Some(letter),
            (None, '[' | '{') => depth += 1,
            (None, ']' | '}') => depth -= 1,
            _ => {}
        }
        letter == ',' && depth == 0 && quote.is_none()
    };
    let items = text.split(is_border).map(str::trim).filter(|item| !item.is_empty());
    let items = items.map(str::to_owned).collect();
    if depth == 0 && quote.is_none() {
        Ok(items)
    } else {
        Err("its brackets or quotes do not pair up".to_owned())
    }
}

/// A name goes into a table on a terminal, which would obey control characters.
fn one_line(name: &str) -> String {
    name.replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(variants: &[&str], sweeps: &[&str]) -> Result<Vec<Variant>, Error> {
        let variants: Vec<_> = variants.iter().map(|text| text.parse().unwrap()).collect();
        list(
            &variants,
            &sweeps.iter().map(|text| text.parse().unwrap()).collect::<Vec<_>>(),
            &Value::Null,
            false,
        )
    }

    #[test]
    fn commas_and_colons_inside_a_value_stay_in_it() {
        let changes =
            ["optimizer.params.betas=[0.9, 0.99]", "split='8,1,1'", "fp16={loss_scale: 1}"];
        let unnamed: Variant = changes.join(",").parse().unwrap();
        assert_eq!(
            (unnamed.name, &unnamed.set),
            (changes.join(","), &changes.map(Into::into).into())
        );
        let named: Variant = format!("a=1, b: {}, bf16", changes.join(", ")).parse().unwrap();
        assert_eq!((&*named.name, named.set), ("a=1, b", unnamed.set));
        assert_eq!(named.preset, "bf16-32bit".parse().ok());
    }

    #[test]
    fn sweeps_give_every_combination_after_a_baseline() {
        let sweeps = ["quantization.state=8bit,4bit", "quantization.block_size=64, 256"];
        let variants = listed(&[], &sweeps).unwrap();
        let expected = ["8bit-block_size-64", "8bit-block_size-256", "4bit-block_size-64"];
        assert_eq!(folders(&variants)[1..4], expected.map(|end| format!("state-{end}")));
        assert_eq!((variants.len(), &*variants[0].name), (5, "fp32"));
        assert_eq!(variants[4].name, "state=4bit, block_size=256");
        assert_eq!(variants[4].set, ["quantization.state=4bit", "quantization.block_size=256"]);
    }

    #[test]
    fn no_name_leaves_the_folder_or_shares_one() {
        let long = format!("{}:", "é".repeat(300));
        let variants =
            listed(&["../..:", "/:", "A b:", "a/B:", "report.html:", &long], &[]).unwrap();
        let expected = ["variant", "variant-2", "a-b", "a-b-2", "report-html", &"é".repeat(60)];
        assert_eq!(folders(&variants), expected);
    }
}
