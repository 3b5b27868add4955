//! Runs a [`Session`] as a strategy of Burn's Learner, for its events, renderer and interrupter.
//!
//! The Learner's own step clones the model, which would force a copy of every weight, and its
//! optimizer sees one tensor at a time. So the strategy takes the model out, and steps it with
//! the mixed-precision optimizer.

use std::sync::{Arc, Mutex, PoisonError};

use burn::data::dataloader::{DataLoader, Progress};
use burn::module::Module;
use burn::tensor::ExecutionError;
use burn::train::renderer::tui::TuiMetricsRendererWrapper;
use burn::train::{
    EventProcessorTraining, InferenceStep, ItemLazy, Learner, LearnerEvent,
    SupervisedLearningStrategy, SupervisedTraining, SupervisedTrainingEventProcessor, TrainOutput,
    TrainStep, TrainingComponents, TrainingItem, TrainingStrategy,
};
use burn_lowbit::Lowbit;
use neox_model::{GptNeox, TokenBatch};

use crate::progress::{BarRenderer, NoEpochLogs, Status};
use crate::session::Session;
use crate::{Error, StepRecord, Trainer, dashboard};

pub(crate) type Loader = Arc<dyn DataLoader<TokenBatch>>;

/// The model as the Learner wants it. It is empty while the session has the weights.
#[derive(Module, Debug)]
struct Learned {
    model: Option<GptNeox>,
}

impl Learned {
    fn loss(&self, batch: &TokenBatch) -> (burn::Tensor<1>, StepRecord) {
        let loss = self.model.as_ref().expect("the Learner holds a model").loss(batch, None);
        (loss.clone(), StepRecord { loss: loss.into_scalar(), ..StepRecord::default() })
    }
}

impl TrainStep for Learned {
    type Input = TokenBatch;
    type Output = StepRecord;

    fn step(&self, batch: TokenBatch) -> TrainOutput<StepRecord> {
        let (loss, record) = self.loss(&batch);
        TrainOutput::new(self, loss.backward(), record)
    }
}

impl InferenceStep for Learned {
    type Input = TokenBatch;
    type Output = StepRecord;

    fn step(&self, batch: TokenBatch) -> StepRecord {
        self.loss(&batch).1
    }
}

impl ItemLazy for StepRecord {
    fn sync(self) -> Result<Self, ExecutionError> {
        Ok(self)
    }
}

/// Burn lends a strategy only `&self`, and takes no result from it.
struct StepCounted {
    input: Mutex<Option<(Session, Lowbit)>>,
    output: Mutex<Option<Result<Trainer, Error>>>,
}

fn take<T>(slot: &Mutex<Option<T>>) -> T {
    slot.lock().unwrap_or_else(PoisonError::into_inner).take().expect("the strategy runs once")
}

impl SupervisedLearningStrategy<Learned> for StepCounted {
    fn fit(
        &self,
        components: TrainingComponents<Learned>,
        learner: Learner<Learned>,
        train: Loader,
        valid: Loader,
        _first_epoch: usize,
    ) -> (Learned, SupervisedTrainingEventProcessor<Learned>) {
        let (session, optimizer) = take(&self.input);
        let model = learner.model().model.expect("the Learner holds a model");
        drop(learner);

        let TrainingComponents { mut event_processor, interrupter, .. } = components;
        let items_total = session.run.steps.train as usize;
        let mut send = |event| interrupter.fail_on_error(event_processor.process_train(event));
        send(LearnerEvent::StartSplit { epoch_number: 1, total_items: items_total });
        let trainer = Trainer::from_parts(&session.run, model, optimizer);
        let outcome = session.train(trainer, &train, &valid, |record| {
            let step = record.step as usize;
            let progress =
                Progress { items_processed: step, items_total, unit: Some("steps".to_owned()) };
            send(LearnerEvent::ProcessedItem(TrainingItem::new(
                record,
                progress,
                Some(step),
                None,
            )));
            interrupter.should_stop()
        });
        send(LearnerEvent::EndSplit(1));

        *self.output.lock().unwrap_or_else(PoisonError::into_inner) = Some(outcome);
        (Learned { model: None }, event_processor)
    }
}

/// Trains to the end of the session.
pub(crate) fn launch(
    session: Session,
    trainer: Trainer,
    train: Loader,
    valid: Loader,
    dashboard: bool,
) -> Result<Trainer, Error> {
    let unused = burn::optim::SgdConfig::new().init();
    let learner =
        Learner::new(Learned { model: Some(trainer.model) }, unused, session.run.schedule.lr);
    let bar = session.bar.clone();
    let input = Mutex::new(Some((session, trainer.optimizer)));
    let strategy = Arc::new(StepCounted { input, output: Mutex::new(None) });
    // The folder is for Burn's own logs and checkpoints, which are all off.
    let training = SupervisedTraining::new("", train, valid)
        .with_training_strategy(TrainingStrategy::Custom(strategy.clone()))
        .with_application_logger(None)
        .with_metric_logger(NoEpochLogs);
    let training = if dashboard {
        let renderer = TuiMetricsRendererWrapper::new(training.interrupter(), None);
        let add = SupervisedTraining::metric_train_numeric;
        dashboard::curves().into_iter().fold(training, add).renderer(Box::new(renderer))
    } else {
        training.metric_train(Status::default()).renderer(Box::new(BarRenderer(bar)))
    };
    let failure = dashboard::unless_aborted(|| training.launch(learner).error)?;
    let trainer = take(&strategy.output)?;
    failure.map_or(Ok(trainer), |error| Err(Error::Progress(error.to_string())))
}
