//! Which of a run's checkpoints must stay.
//!
//! The folder is read once, so that a save costs the same however many checkpoints it holds.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::path::Path;

use neox_config::Checkpoints;

use super::Retention;
use super::names::step_folders;
use super::survey::survey;

#[derive(Default)]
pub(super) struct Ledger {
    keep_last: Option<usize>,
    /// The last `keep_last` that are not rolling, oldest first.
    recent: VecDeque<(u64, Retention)>,
    /// Those that nothing keeps, but for being the newest, the best or the last healthy one.
    expired: BTreeSet<u64>,
    /// The step and the loss of the best, for each validation fingerprint that the run has had.
    best: HashMap<String, (u64, f64)>,
    /// Those past the one that the run went on from. They are of another history.
    ahead: BTreeSet<u64>,
}

impl Ledger {
    /// Of a run in `root` that goes on from its checkpoint of step `newest`, if from any.
    pub fn read(root: &Path, newest: Option<u64>, settings: &Checkpoints) -> Self {
        let (ours, ahead): (Vec<_>, Vec<_>) =
            step_folders(root).into_iter().partition(|(step, _)| Some(*step) <= newest);
        let ahead = ahead.into_iter().map(|(step, _)| step).collect();
        let mut ledger = Self { keep_last: settings.keep_last, ahead, ..Self::default() };
        for entry in survey(root, ours) {
            let is_listed = settings.kept_steps.binary_search(&entry.step).is_ok();
            if let Some(retention) = entry.retention {
                ledger.enter(entry.step, if is_listed { Retention::Permanent } else { retention });
            }
            if let Some(loss) = entry.valid_loss {
                ledger.enter_loss(entry.step, &entry.validation_fingerprint, loss);
            }
        }
        ledger
    }

    /// Takes in the newest checkpoint. If that is there already, it keeps the longer retention.
    pub fn enter(&mut self, step: u64, retention: Retention) {
        if let Some((_, held)) = self.recent.back_mut().filter(|(last, _)| *last == step) {
            *held = retention.max(*held);
        } else if retention == Retention::Rolling {
            self.expired.insert(step);
        } else {
            self.expired.remove(&step);
            self.recent.push_back((step, retention));
            if self.keep_last.is_some_and(|keep| self.recent.len() > keep)
                && let Some((oldest, Retention::Recent)) = self.recent.pop_front()
            {
                self.expired.insert(oldest);
            }
        }
    }

    pub fn is_best(&self, fingerprint: &str, loss: f64) -> bool {
        self.best.get(fingerprint).is_none_or(|&(_, lowest)| loss < lowest)
    }

    pub fn enter_loss(&mut self, step: u64, fingerprint: &str, loss: f64) {
        if self.is_best(fingerprint, loss) {
            self.best.insert(fingerprint.to_owned(), (step, loss));
        }
    }

    /// Takes out those among `steps` that can go.
    pub fn take_expired(&mut self, steps: Range<u64>) -> Vec<u64> {
        let is_best = |step: u64| self.best.values().any(|&(best, _)| best == step);
        self.expired.extract_if(.., |step| steps.contains(step) && !is_best(*step)).collect()
    }

    /// Takes out those of another history that a run at `step` has caught up with.
    pub fn take_overtaken(&mut self, step: u64) -> Vec<u64> {
        self.ahead.extract_if(..=step, |_| true).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Retention::{Permanent, Recent, Rolling};
    use super::*;

    fn ledger(keep_last: Option<usize>, retentions: &[Retention]) -> Ledger {
        let mut ledger = Ledger { keep_last, ..Ledger::default() };
        retentions.iter().zip(1..).for_each(|(&retention, step)| ledger.enter(step, retention));
        ledger
    }

    #[test]
    fn a_rolling_checkpoint_displaces_only_the_last_rolling_one() {
        let retentions = [Permanent, Recent, Recent, Rolling, Recent, Rolling, Rolling];
        assert_eq!(ledger(Some(2), &retentions).take_expired(0..7), [2, 4, 6]);
        assert_eq!(ledger(None, &retentions).take_expired(0..7), [4, 6]);
    }

    #[test]
    fn the_best_of_each_validation_set_stays_until_it_is_beaten() {
        let mut ledger = ledger(Some(1), &[Recent; 5]);
        for (step, fingerprint, loss) in [(1, "a", 3.0), (2, "a", 3.0), (3, "b", 5.0)] {
            ledger.enter_loss(step, fingerprint, loss);
        }
        assert_eq!(ledger.take_expired(0..5), [2, 4]);
        ledger.enter_loss(5, "b", 4.0);
        assert_eq!(ledger.take_expired(0..5), [3]);
    }

    #[test]
    fn a_rolling_checkpoint_that_ends_a_run_stays() {
        let mut ledger = ledger(Some(1), &[Rolling]);
        ledger.enter(1, Permanent);
        ledger.enter(1, Rolling);
        ledger.enter(2, Recent);
        assert!(ledger.take_expired(0..2).is_empty());
    }
}
