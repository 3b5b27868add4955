//! One process's checks, in their order. They involve no other process.

use burn::tensor::Device;
use indicatif::HumanCount;
use neox_config::{
    Config, Dpo, Packing, Precision, RuleConfig, Run, SecondMoment, Storage, WeightFormat,
};
use neox_device::DeviceChoice;
use neox_metrics::{Alternative, RunFile};
use neox_model::optimizer;
use neox_plan::Plan;
use neox_store::{Description, Error, Locks, Needs, Reference, Room};

use crate::checks::{
    check_folders, check_load, check_room, explain_growth, lacks_precision, lock_early,
};
use crate::data::{Purpose, tokenizer_of};
use crate::fit::Budget;
use crate::limit::check_fits;
use crate::resume::{describe_run, reconcile, stored_reference};
use crate::setup::blame;
use crate::{MemoryLimit, RunData, Setup};

/// Where one process of a run works.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// The value of `--device`.
    pub device: DeviceChoice,
    /// Its number among the ranks of its machine.
    pub place: usize,
    /// How many ranks have its machine, itself included.
    pub neighbours: usize,
    /// How many ranks have its device, itself included.
    pub sharers: usize,
    /// Whether it is the rank that writes the run's folders.
    pub leads: bool,
    /// Whether the CPUs of all ranks multiply BF16 faster than FP16.
    pub hosts_favor_bf16: bool,
}

/// A run with its device and its data open, and its model not yet built.
pub struct Prepared {
    /// What it is.
    pub setup: Setup,
    /// What it trains on.
    pub data: RunData,
    /// What its checkpoints will record.
    pub description: Description,
    /// For a DPO run that resumes, what its checkpoint keeps of the reference model.
    pub reference: Option<Reference>,
    /// The name of `device`, which is never [`DeviceChoice::Auto`].
    pub choice: DeviceChoice,
    /// Where it trains.
    pub device: Device,
    /// The leader's watch on the disk, if there are checkpoints to come.
    pub room: Option<Room>,
    /// They keep other trainers out of its folders.
    pub locks: Locks,
}

impl Prepared {
    /// Checks the config, the device, the memory, the folders, the data, and the model or checkpoint
    /// to start from.
    pub fn new(config: &Config, placement: Placement, limit: MemoryLimit) -> Result<Self, Error> {
        let Placement { device, place, neighbours, sharers, leads, hosts_favor_bf16 } = placement;
        let mut locks = if leads { lock_early(config)? } else { Locks::default() };
        let mut setup = Setup::new(config, Needs::All)?;
        let (choice, device) = device.open(place)?;
        if hosts_favor_bf16 && choice == DeviceChoice::Cpu {
            setup.prefer_bf16()?;
        }
        setup.suit_precision(choice, &device)?;
        let settings = optimizer::config(&setup.run, &[]);
        settings.validate().map_err(blame(config, "optimizer"))?;
        if !settings.precision.runs_on(&device) {
            return Err(lacks_precision(config, setup.run.precision, choice));
        }
        check_load(&setup)?;

        // Before the data, so as not to tokenise a corpus for a hopeless run.
        let tokenizer = tokenizer_of(&setup.config, &setup.run)?;
        let vocab = setup.run.model.padded_vocab(tokenizer.vocab_size());
        let fits = |setup: &Setup| {
            check_fits(setup, vocab, (choice, &device), limit, [sharers, neighbours])
        };
        let bytes = limit.room(choice, choice.capacity(&device), sharers);
        let budget = config.fit().is_none().then_some(Budget { vocab, device: choice, bytes });
        // Without either, the length is the model's longest until the data makes it less.
        if config.is_set("seq_length") || setup.base.is_some() {
            budget.iter().try_for_each(|budget| budget.fit(&mut setup, None))?;
            fits(&setup)?;
        }
        let data = RunData::open(&mut setup, tokenizer, Purpose::Training, budget)?;
        let planned = fits(&setup).map_err(|error| explain_growth(&setup, error))?;
        setup.notes.insert(0, planned);
        data.draw(&setup.config)?;
        let mut description = describe_run(&setup, &data)?;

        let mut notes = [&*setup.notes, &setup.run.notes, &data.notes].concat();
        notes.splice(..0, recipe_notes(&setup));
        notes.extend(muon_warning(&setup));
        let head_size = setup.run.model.head_size();
        notes.extend(choice.attention_note(&device, settings.precision.dtype(), head_size));
        if setup.run.int8.is_some() || setup.run.frozen.as_ref().is_some_and(|it| it.base.is_int8())
        {
            notes.extend(choice.int8_note(&device));
        }
        let mut reference = None;
        if let Some(checkpoint) = &setup.resume {
            notes.extend(reconcile(&mut description, checkpoint, &setup, &data)?);
            reference = stored_reference(checkpoint, &setup, &data)?;
            setup.run.schedule = description.schedule;
        } else if let Some(base) =
            setup.weights.as_ref().filter(|base| base.vocab() != description.vocab)
        {
            let (entries, rows) = (data.tokenizer.vocab_size(), base.vocab());
            let problem = format!(
                "the tokenizer has {entries} entries, but {} has rows for {rows}",
                base.name()
            );
            return Err(Error::input(setup.config.origin("tokenizer_type"), problem));
        }
        if setup.resume.is_none() && setup.run.checkpoints.save.is_some() {
            let refusal = neox_hf::check_exportable(&setup.run.model).err();
            notes.extend(refusal.map(|why| format!("`export` will refuse this run, since {why}")));
        }
        let mut room = None;
        if leads {
            notes.extend(check_folders(&setup, &mut locks)?);
            room = check_room(&setup, vocab, &mut notes)?;
        }
        setup.notes = notes;
        Ok(Self { setup, data, description, reference, choice, device, room, locks })
    }

    /// Its `run.json`. A run that resumes keeps the measurements on record until it has its own.
    pub fn run_file(&self) -> Result<RunFile, Error> {
        let (Setup { run, resume, .. }, vocab) = (&self.setup, self.description.vocab);
        let plan = self.setup.plan(run, vocab, self.choice)?;
        let others = Plan::alternatives(run, vocab, self.choice).into_iter();
        let earlier = resume.as_ref().and(run.log_dir.as_deref()).and_then(RunFile::read);
        Ok(RunFile {
            version: RunFile::VERSION,
            label: Some(plan.label),
            device: Some(self.choice.to_string()),
            parameters: Some(plan.parameters),
            train_iters: Some(run.steps.train),
            tokens_per_step: Some(
                (run.batch.global() * run.sequences_per_sample() * run.batch.seq_length) as u64,
            ),
            planned: Some(plan.memory),
            alternatives: others
                .map(|it| Alternative { label: it.label, planned: it.memory })
                .collect(),
            ..earlier.unwrap_or_default()
        })
    }

    /// Two lines for the user, on its model and on its data.
    pub fn summary(&self) -> [String; 2] {
        let Run { model, batch, precision, steps, optimizer, frozen, int8, .. } = &self.setup.run;
        let mut parameters =
            HumanCount(model.parameter_count(self.description.vocab) as u64).to_string();
        if let Some(frozen) = frozen {
            let adapters = model.parameters(0).flat_map(|it| frozen.trained(&it));
            let stored = match frozen.base {
                Storage::Float => String::new(),
                base => format!(", the blocks' matrices in {}", base.name()),
            };
            parameters = format!(
                "LoRA over {parameters} frozen parameters{stored}: {}",
                HumanCount(adapters.map(|it| it.elements() as u64).sum())
            );
        }
        let precision = match precision {
            Precision::Fp32 if optimizer.weights != WeightFormat::Int8 => {
                precision.name().to_owned()
            }
            _ => format!("{} ({} weights)", precision.name(), optimizer.weights),
        };
        let (bits, rule, device) = (optimizer.state.bits(), optimizer.rule.name(), self.choice);
        let factored =
            if optimizer.second_moment == SecondMoment::Factored { "factored " } else { "" };
        let products = if int8.is_some() { " and INT8 products" } else { "" };
        let (samples, length, data) =
            (batch.global(), batch.seq_length, self.data.training.summary());
        let step = match (self.setup.run.dpo, self.setup.run.data.packing) {
            (Some(Dpo { beta, reference_free }), _) => format!(
                "{}, by {}DPO with beta {beta}",
                neox_data::counted(samples, "pair"),
                if reference_free { "reference-free " } else { "" }
            ),
            (_, Packing::Auto) if self.data.train.samples().has_epochs() => {
                neox_data::counted(samples as u64, "example")
            }
            _ => format!("{samples} x {length} tokens"),
        };
        [
            format!(
                "{parameters} parameters in {precision} with {bits}-bit {factored}{rule}{products}, on {device}"
            ),
            format!("{} of {step}, from {data}", neox_data::counted(steps.train, "step")),
        ]
    }
}

/// What a recipe has come to, and how to train for longer if that is too short to learn much.
fn recipe_notes(Setup { config, run, resume, .. }: &Setup) -> Vec<String> {
    const FEW_STEPS: u64 = 20;
    let Some(name) = config.recipe().filter(|_| resume.is_none()) else { return Vec::new() };
    let Run { steps, schedule, batch, model, .. } = run;
    let epochs =
        steps.epochs.map_or(String::new(), |epochs| neox_data::counted(epochs, "epoch") + ", ");
    let recomputing = match run.recomputation.layers {
        0 => String::new(),
        some => format!(", recomputing {some} of {} layers", model.layers),
    };
    let mut notes = vec![format!(
        "{name} recipe: {epochs}learning rate {:.2e}, micro batches of {}{recomputing}",
        schedule.lr, batch.micro
    )];
    if let Some(epochs) = steps.epochs
        && steps.train < FEW_STEPS
        && config.is_from_file("train_epochs")
    {
        notes.push(format!(
            "so few steps may teach the model little; add data, or train for longer with \
             --set train_epochs={}",
            (FEW_STEPS * epochs).div_ceil(steps.train)
        ));
    }
    notes
}

/// A published model does not say what trained it, and that is nearly always Adam.
fn muon_warning(Setup { run, weights, resume, .. }: &Setup) -> Option<String> {
    let (base, rule) = (weights.as_ref().filter(|_| resume.is_none())?, run.optimizer.rule);
    let is_used_to_it = base.checkpoint().is_some_and(|it| it.rule() == rule.name());
    (matches!(rule, RuleConfig::Muon(_)) && !is_used_to_it).then(|| {
        format!(
            "warning: Muon is for training from scratch, and fine-tunes worse than Adam unless it \
             has trained {} too",
            base.name()
        )
    })
}
