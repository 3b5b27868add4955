//! What runs in a process of its own: the check of all variants, and the training of one.

use neox_config::Run;
use neox_metrics::Row;
use neox_train::{Event, Job};

use crate::Error;
use crate::protocol::{Checked, Request, answer, receive};
use crate::record::{Identity, Record};
use crate::task::Task;
use crate::usage::Recorder;

/// Does what a [`Study`](crate::Study) asks on standard input, and answers on standard output.
/// `note` gets the lines for the user.
pub fn serve(note: fn(&str)) -> Result<(), Error> {
    match receive()? {
        Request::Check(tasks) => answer(check_all(&tasks)),
        Request::Train(task, checked) => answer(train(&task, &checked, note)),
    }
}

fn check_all(tasks: &[Task]) -> Result<Vec<Checked>, Error> {
    let (mut all, mut earlier) = (Vec::new(), Vec::new());
    let mut treatments = Vec::new();
    for task in tasks {
        let (job, identity) = check(task).map_err(|error| error.in_variant(&task.name))?;
        let data = job.prepared.data.whole_fingerprint();
        let ours = Essence { name: &task.name, run: job.run().clone(), data };
        let is_earlier = Record::read(&task.folder())?.is_some_and(|it| it.has_earlier_result());
        let stale = "was scored by an earlier release, so its loss does not compare with a new one; \
                     remove its folder to train it again";
        let treatment = task.treatment()?;
        let group = treatments.iter().position(|other| *other == treatment).unwrap_or(all.len());
        treatments.push(treatment);
        all.push(Checked {
            identity,
            label: job.run().label(),
            device: job.prepared.choice.to_string(),
            steps: job.run().steps.train,
            seed: job.run().seed,
            group,
            caveat: is_earlier.then(|| stale.to_owned()).or(ours.caveat(&earlier)),
        });
        earlier.push(ours);
    }
    Ok(all)
}

fn check(task: &Task) -> Result<(Job, Identity), Error> {
    let (config, folder) = (task.config()?, task.folder());
    let earlier = Record::read(&folder)?.map(|record| record.identity);
    let continues = |now: &Identity| match earlier.as_ref().and_then(|then| now.difference(then)) {
        Some(difference) => Err(Error::Input(format!(
            "{} was trained with {difference}; give another --out, or remove that folder",
            folder.display()
        ))),
        None => Ok(()),
    };
    // Before the checkpoint objects, with advice on how to resume in spite of the change.
    let identity = Identity::of_keys(&config);
    continues(&identity)?;
    let job = task.prepare(&config)?;
    let identity = identity.with_inputs(&job)?;
    continues(&identity)?;
    Ok((job, identity))
}

/// A variant's run less its folders and notes.
struct Essence<'a> {
    name: &'a str,
    run: Run,
    data: String,
}

impl Essence<'_> {
    /// The first thing besides precision and optimizer in which the two differ.
    fn difference(&self, other: &Self) -> Option<&'static str> {
        let (ours, theirs) = (&self.run, &other.run);
        let batches = |run: &Run| (run.batch.global(), run.batch.seq_length, run.steps.train);
        let validation = |run: &Run| (run.steps.eval_interval, run.steps.eval_batches);
        let differences = [
            (ours.seed != theirs.seed, "another seed"),
            (ours.model != theirs.model, "another model"),
            (self.data != other.data, "other data"),
            (batches(ours) != batches(theirs), "other batches"),
            (validation(ours) != validation(theirs), "other validation batches"),
            (ours.schedule != theirs.schedule, "another learning rate schedule"),
        ];
        differences.into_iter().find_map(|(differs, what)| differs.then_some(what))
    }

    fn repeats(&self, other: &Self) -> bool {
        let settings = |run: &Run| {
            let formats = (run.precision, run.int8.clone(), run.frozen.clone());
            (formats, run.optimizer.clone(), run.batch, run.recomputation)
        };
        self.difference(other).is_none() && settings(&self.run) == settings(&other.run)
    }

    fn caveat(&self, earlier: &[Self]) -> Option<String> {
        if let Some(Self { name, .. }) = earlier.iter().find(|other| self.repeats(other)) {
            return Some(format!("trains just as `{name}` does"));
        }
        let what = self.difference(earlier.first()?)?;
        Some(format!("has {what} than the baseline, so its gap is not that of precision alone"))
    }
}

/// Returns why the run diverged, if it did.
fn train(task: &Task, checked: &Checked, note: fn(&str)) -> Result<Option<String>, Error> {
    let job = task.prepare(&task.recording_config(checked.steps)?)?;
    // Hours may have passed since the check.
    let identity = Identity::of_keys(&task.config()?).with_inputs(&job)?;
    if let Some(difference) = identity.difference(&checked.identity) {
        return Err(Error::Input(format!("the comparison began with {difference}")));
    }
    Record { identity, outcome: None }.write(&task.folder())?;

    let recorder = Recorder::start(&task.folder(), job.prepared.choice, note)?;
    let (mut record_step, steps) = (recorder.steps(), job.run().steps);
    let trained = job.train(move |event| match event {
        Event::Note(text) => note(&text),
        Event::Row(Row::Step(step)) => {
            record_step(&step);
            if step.step.is_multiple_of(steps.log_interval) {
                note(&format!("step {} of {}: loss {:.4}", step.step, steps.train, step.loss));
            }
        }
        Event::Row(Row::Evaluation(row)) => {
            let (part, loss) = row.result();
            note(&format!("step {}: {part} loss {loss:.4}", row.step))
        }
        Event::Breakdown(_) => {}
    });
    let recorded = recorder.finish();
    match trained {
        Ok(_) => recorded.map(|()| None),
        Err(error) if error.is_divergence() => Ok(Some(error.to_string())),
        Err(error) => Err(error.into()),
    }
}
