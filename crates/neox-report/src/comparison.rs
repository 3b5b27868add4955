//! The results of `neox8 compare`: `comparison.json`, and its table.

use std::fmt;
use std::path::Path;

use indicatif::{HumanBytes, HumanCount};
use serde::{Deserialize, Serialize};

use crate::noise::{GapTest, Losses};
use crate::table::{Table, cell};
use crate::{Error, read_json, replace_file};

const FILE: &str = "comparison.json";
const VERSION: u32 = 1;

/// Variants of one run, side by side. It displays as a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Comparison {
    version: u32,
    /// The device that trained them.
    pub device: String,
    /// The first is the baseline.
    pub variants: Vec<Outcome>,
    /// For each variant but the baseline, with all its seeds together.
    #[serde(default)]
    pub noise: Vec<Noise>,
}

/// How a variant's gap stands to the noise of seeds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Noise {
    /// The name of its first run.
    pub name: String,
    /// `None` with one seed on each side, or if one of the runs has no loss: to leave out those
    /// that diverged would flatter the rest.
    pub test: Option<GapTest>,
}

/// What came of one variant.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// What the table calls it.
    pub name: String,
    /// Its run folder, inside the comparison's.
    pub folder: String,
    /// Its `seed`.
    pub seed: Option<u32>,
    /// The place of the first variant that differs from it in nothing but the seed.
    #[serde(default)]
    pub group: usize,
    /// The place of the variant that its gap is taken to.
    #[serde(default)]
    pub baseline: usize,
    /// How far it got.
    pub status: Status,
    /// Why it diverged or failed.
    pub problem: Option<String>,
    /// Steps done.
    pub steps: u64,
    /// Those of them that overflowed, and so changed no weight.
    #[serde(default)]
    pub skipped: u64,
    /// The validation loss at the end, in nats a token. Only a finished variant has one.
    pub valid_loss: Option<f64>,
    /// That loss less the baseline's.
    pub gap: Option<f64>,
    /// Resident memory on a CPU, reserved memory on a GPU.
    pub peak_bytes: Option<u64>,
    /// The speed of the median step.
    pub tokens_per_s: Option<f64>,
    /// The share of the steps' time in which a kernel ran, from 0 to 1.
    pub gpu_utilisation: Option<f64>,
    /// What the GPU drew, or on a CPU its packages and memory.
    pub joules_per_token: Option<f64>,
}

/// How far a variant got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// It has steps left to take.
    #[default]
    Unfinished,
    /// It took all of its steps.
    Finished,
    /// Its numbers stopped being finite. That is a result, and is not tried again.
    Diverged,
    /// Something else ended it, such as a full disk.
    Failed,
}

impl Outcome {
    fn cells(&self, is_baseline: bool) -> Vec<String> {
        let loss = match self.status {
            Status::Finished => cell(self.valid_loss, |loss| format!("{loss:.4}")),
            Status::Diverged => format!("diverged at step {}", self.steps),
            Status::Failed => "failed".to_owned(),
            Status::Unfinished => "unfinished".to_owned(),
        };
        let reading = |figure: Option<String>| figure.unwrap_or("not available".to_owned());
        vec![
            self.name.clone(),
            loss,
            if is_baseline { "baseline".to_owned() } else { cell(self.gap, signed) },
            cell(self.peak_bytes, HumanBytes),
            cell(self.tokens_per_s, speed),
            reading(self.gpu_utilisation.map(|share| format!("{:.0}%", 100.0 * share))),
            reading(self.joules_per_token.map(energy)),
        ]
    }
}

impl Comparison {
    /// Sets each variant's gap to its baseline, and tests those gaps against the noise of seeds.
    pub fn new(device: String, mut variants: Vec<Outcome>) -> Self {
        let losses: Vec<_> = variants.iter().map(|variant| variant.valid_loss).collect();
        for variant in &mut variants {
            let baseline = losses.get(variant.baseline).copied().flatten();
            variant.gap = variant.valid_loss.zip(baseline).map(|(ours, theirs)| ours - theirs);
        }
        let by_seed = |group| -> Option<Losses> {
            let runs = variants.iter().filter(|variant| variant.group == group);
            runs.map(|variant| variant.seed.zip(variant.valid_loss)).collect()
        };
        let firsts = variants.iter().enumerate().filter(|(place, it)| it.group == *place).skip(1);
        let noise = firsts.map(|(group, first)| Noise {
            name: first.name.clone(),
            test: by_seed(group).zip(by_seed(0)).and_then(|(it, base)| GapTest::of(&it, &base)),
        });
        Self { version: VERSION, device, noise: noise.collect(), variants }
    }

    /// The comparison in `folder`, if that holds one.
    pub fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(FILE);
        match read_json::<Self>(&path)? {
            Some(Self { version, .. }) if version != VERSION => {
                let problem = format!("its version is {version}, and this neox8 reads {VERSION}");
                Err(Error::read(&path, problem))
            }
            found => Ok(found),
        }
    }

    /// Writes `comparison.json` in `folder`.
    pub fn write(&self, folder: &Path) -> Result<(), Error> {
        replace_file(&folder.join(FILE), &format!("{:#}\n", serde_json::json!(self)))
    }

    /// A sentence for each variant that is not known to be within `max_gap` of the baseline, on
    /// either side.
    pub fn beyond(&self, max_gap: f64) -> Vec<String> {
        let objection = |Outcome { name, valid_loss, gap, .. }: &Outcome| match (valid_loss, gap) {
            (None, _) => Some(format!("`{name}` has no validation loss")),
            (_, Some(gap)) if gap.is_nan() || gap.abs() > max_gap => {
                Some(format!("`{name}` has a gap of {}", signed(*gap)))
            }
            _ => None,
        };
        self.variants.iter().filter_map(objection).collect()
    }

    /// A sentence for each variant that diverged, failed, or skipped enough steps to fall behind.
    pub fn remarks(&self) -> Vec<String> {
        let remark = |Outcome { name, problem, steps, skipped, .. }: &Outcome| match problem {
            Some(problem) => Some(format!("`{name}`: {problem}")),
            None => (*skipped > steps / 100).then(|| {
                format!(
                    "`{name}` skipped {skipped} of {steps} steps on overflow, which adds to its \
                     gap; a lower `fp16.initial_scale_power` spares a short run most of them"
                )
            }),
        };
        self.variants.iter().filter_map(remark).collect()
    }

    /// Sentences on whether the gaps are within the noise of seeds.
    pub fn verdicts(&self) -> Vec<String> {
        let verdict = |Noise { name, test }: &Noise| {
            let GapTest { paired, seeds, gap, margin, p_value, within_noise } = test.as_ref()?;
            let finding = match (within_noise, *gap > 0.0) {
                (true, _) => "within the noise of seeds",
                (false, true) => "worse than the baseline",
                (false, false) => "better than the baseline",
            };
            let seeds = match seeds {
                [both, _] if *paired => format!("{both} paired seeds"),
                [ours, theirs] => format!("{ours} against {theirs} seeds"),
            };
            let (gap, margin) = (signed(*gap), signed(*margin));
            let p = if *p_value < 0.001 { "< 0.001".to_owned() } else { format!("= {p_value:.3}") };
            Some(format!("`{name}` is {finding}: {gap} ± {} ({seeds}, p {p})", &margin[1..]))
        };
        let mut verdicts: Vec<_> = self.noise.iter().filter_map(verdict).collect();
        if verdicts.len() < self.noise.len() {
            let gaps = if verdicts.is_empty() { "a gap" } else { "another gap" };
            let has_one_seed = self.variants.iter().all(|it| it.seed == self.variants[0].seed);
            verdicts.push(
                match has_one_seed || self.variants.iter().all(|it| it.valid_loss.is_some()) {
                    true => {
                        format!("one seed cannot tell {gaps} from noise; for more, add --seeds 3")
                    }
                    false => {
                        format!("{gaps} cannot be told from noise until all its runs have a loss")
                    }
                },
            );
        }
        verdicts
    }

    pub(crate) fn table(&self) -> Table {
        let header = vec![
            "variant",
            "validation loss",
            "gap",
            "peak memory",
            "tokens/s",
            "GPU utilisation",
            "energy/token",
        ];
        let rows = self
            .variants
            .iter()
            .enumerate()
            .map(|(n, variant)| variant.cells(n == variant.baseline));
        Table { header, rows: rows.collect() }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table().fmt(f)
    }
}

/// A gap too small for four places is still not shown as none.
fn signed(gap: f64) -> String {
    if gap != 0.0 && gap.abs() < 1e-4 { format!("{gap:+.1e}") } else { format!("{gap:+.4}") }
}

pub(crate) fn speed(tokens_per_s: f64) -> String {
    match tokens_per_s {
        ..10.0 => format!("{tokens_per_s:.2}"),
        _ => HumanCount(tokens_per_s.round() as u64).to_string(),
    }
}

fn energy(joules: f64) -> String {
    match joules {
        ..1e-3 => format!("{:.1} µJ", joules * 1e6),
        ..1.0 => format!("{:.2} mJ", joules * 1e3),
        _ => format!("{joules:.2} J"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn comparison(losses: &[Option<f64>]) -> Comparison {
        let variant = |(n, &valid_loss): (usize, &Option<f64>)| Outcome {
            valid_loss,
            status: if valid_loss.is_some() { Status::Finished } else { Status::Diverged },
            name: format!("v{n}"),
            ..Outcome::default()
        };
        Comparison::new("cpu".to_owned(), losses.iter().enumerate().map(variant).collect())
    }

    #[test]
    fn a_gap_on_either_side_a_nan_and_a_missing_loss_are_all_beyond_the_bound() {
        let losses = [Some(2.0), Some(2.25), Some(2.5), Some(1.5), Some(f64::NAN), None];
        assert_eq!(
            comparison(&losses).beyond(0.25),
            [
                "`v2` has a gap of +0.5000",
                "`v3` has a gap of -0.5000",
                "`v4` has a gap of NaN",
                "`v5` has no validation loss"
            ]
        );
        assert_eq!(comparison(&[None, Some(2.0)]).beyond(1e9), ["`v0` has no validation loss"]);
    }

    #[test]
    fn each_variant_is_judged_over_all_its_seeds_unless_one_has_no_loss() {
        let by_seed = [
            [Some(2.0), Some(2.11), Some(2.04), Some(1.89), Some(1.0)],
            [Some(2.4), Some(2.52), Some(2.38), Some(2.28), None],
            [Some(1.8), Some(1.93), Some(1.81), Some(1.67), Some(1.0)],
        ];
        let mut variants = comparison(by_seed.as_flattened()).variants;
        for (place, variant) in variants.iter_mut().enumerate() {
            (variant.seed, variant.group) = (Some(place as u32 / 5), place % 5);
            variant.baseline = place - variant.group;
        }
        let verdicts = |runs| Comparison::new(String::new(), variants[..runs].into()).verdicts();
        assert_eq!(
            verdicts(15),
            [
                "`v1` is worse than the baseline: +0.1200 ± 0.0248 (3 paired seeds, p = 0.002)",
                "`v2` is within the noise of seeds: +0.0100 ± 0.0745 (3 paired seeds, p = 0.622)",
                "`v3` is better than the baseline: -0.1200 ± 0.0248 (3 paired seeds, p = 0.002)",
                "another gap cannot be told from noise until all its runs have a loss",
            ]
        );
        assert_eq!(verdicts(5), ["one seed cannot tell a gap from noise; for more, add --seeds 3"]);
    }

    #[test]
    fn skipping_over_one_step_in_a_hundred_is_remarked_on() {
        let mut comparison = comparison(&[Some(2.0); 3]);
        for (variant, skipped) in comparison.variants.iter_mut().zip([0, 3, 4]) {
            (variant.steps, variant.skipped) = (300, skipped);
        }
        let [remark] = &comparison.remarks()[..] else { panic!("{:?}", comparison.remarks()) };
        assert!(remark.starts_with("`v2` skipped 4 of 300 steps"), "{remark}");
    }

    #[test]
    fn the_table_gives_units_and_says_what_is_not_available() {
        let mut comparison = comparison(&[Some(2.0), Some(2.00002), None]);
        let measured = &mut comparison.variants[1];
        (measured.peak_bytes, measured.tokens_per_s) = (Some(3 << 29), Some(123_456.7));
        (measured.gpu_utilisation, measured.joules_per_token) = (Some(0.973), Some(0.0042));
        let expected = "\
variant     validation loss       gap  peak memory  tokens/s  GPU utilisation   energy/token
v0                   2.0000  baseline            -         -    not available  not available
v1                   2.0000   +2.0e-5     1.50 GiB   123,457              97%        4.20 mJ
v2       diverged at step 0         -            -         -    not available  not available";
        assert_eq!(comparison.to_string(), expected);
    }
}
