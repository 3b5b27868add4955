//! The executor on a model that is not ours, with schedules, sinks and residencies of a user's own.

use std::collections::HashSet;

use burn::module::{Module, Param, ParamId};
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::{DType, Device, Gradients, Tensor};
use burn_lowbit::nn::Linear;
use burn_lowbit::optim::GradientSums;
use burn_lowbit::parameters::{ParameterVisitor, visit_parameters};
use burn_lowbit::pass::{Action, Executor, Keep, Schedule, Sink, Stage, Task};
use burn_lowbit::{AdamConfig, LowbitConfig};

use crate::support::*;

const STAGES: usize = 5;

#[derive(Module, Debug)]
struct Layer {
    linear: Linear,
    is_last: bool,
}

impl Stage<2> for Layer {
    type Batch = Tensor<2>;

    fn forward(&self, input: Option<Tensor<2>>, batch: &Tensor<2>) -> Tensor<2> {
        let x = self.linear.forward(input.unwrap_or(batch.clone())).tanh();
        if self.is_last { x.square().mean().unsqueeze() } else { x }
    }
}

fn chain() -> Vec<Layer> {
    let layer = |index: usize| {
        let weight = random([8, 8], index as u64, DType::F32, &Device::flex()) / 2;
        let linear = Linear::new(Param::from_tensor(weight.autodiff()), None);
        Layer { linear, is_last: index + 1 == STAGES }
    };
    (0..STAGES).map(layer).collect()
}

fn batch(micro_batch: usize) -> Tensor<2> {
    random([4, 8], 100 + micro_batch as u64, DType::F32, &Device::flex())
}

fn loss(chain: &[Layer], micro_batch: usize) -> Tensor<1> {
    let x = chain.iter().fold(None, |x, layer| Some(layer.forward(x, &batch(micro_batch))));
    x.unwrap().reshape([1])
}

/// All gradients in `sums`, or else all weights.
fn numbers(chain: &Vec<Layer>, sums: Option<&GradientSums>) -> Vec<f32> {
    struct Gather<'a>(Option<&'a GradientSums>, Vec<f32>);

    impl ParameterVisitor for Gather<'_> {
        fn visit<const D: usize>(&mut self, _: &str, param: &Param<Tensor<D>>) {
            self.1
                .extend(values(&self.0.map_or(param.val(), |sums| sums.unscaled(param).unwrap())));
        }
    }

    let mut gather = Gather(sums, Vec::new());
    visit_parameters(chain, &mut gather);
    gather.1
}

fn gradients(tasks: Vec<Task>) -> Vec<f32> {
    let (chain, optimizer) = LowbitConfig::new(AdamConfig::new()).init(chain()).unwrap();
    let mut sums = optimizer.begin_step(2);
    numbers(&Executor::default().run(chain, tasks, batch, &mut sums), Some(&sums))
}

fn tasks(micro_batches: usize, recompute: Option<usize>) -> Vec<Task> {
    Schedule { stages: STAGES, micro_batches, recompute, spared: 0 }.tasks().collect()
}

fn sparing(spared: usize) -> Schedule {
    Schedule { stages: STAGES, micro_batches: 2, recompute: Some(2), spared }
}

fn by_stage(recompute: Option<usize>) -> Vec<Task> {
    Schedule { stages: STAGES, micro_batches: 2, recompute, spared: 0 }.tasks_by_stage().collect()
}

#[test]
fn a_group_keeps_its_first_input_and_is_recomputed_just_before_it_goes_backward() {
    let letter = |Task { stage, action, .. }| match action {
        Action::Forward(Keep::Graph) => format!("F{stage}"),
        Action::Forward(Keep::Input) => format!("i{stage}"),
        Action::Forward(Keep::Nothing) => format!("n{stage}"),
        Action::Recompute => format!("R{stage}"),
        Action::Backward => format!("B{stage}"),
    };
    let order = |tasks: Vec<_>| tasks.into_iter().map(letter).collect::<Vec<_>>().join(" ");
    assert_eq!(order(tasks(1, None)), "F0 F1 F2 F3 F4 B4 B3 B2 B1 B0");
    assert_eq!(order(tasks(1, Some(2))), "F0 i1 n2 i3 F4 B4 R3 B3 R1 R2 B2 B1 B0");
    let first_pass =
        |spared| order(sparing(spared).tasks().filter(|it| it.micro_batch == 0).collect());
    assert_eq!(first_pass(2), "F0 i1 F2 F3 F4 B4 B3 B2 R1 B1 B0");
    assert_eq!(first_pass(9), order(tasks(1, None)));
    assert_eq!(
        order(by_stage(Some(2))),
        "F0 i1 n2 i3 F4 B4 F0 i1 n2 i3 F4 B4 R3 B3 R3 B3 R1 R2 B2 B1 R1 R2 B2 B1 B0 B0"
    );
}

#[test]
fn every_order_of_tasks_gives_the_gradients_of_one_graph() {
    let (whole, optimizer) = LowbitConfig::new(AdamConfig::new()).init(chain()).unwrap();
    let mut sums = optimizer.begin_step(2);
    (0..2).for_each(|micro_batch| sums.backward(&whole, loss(&whole, micro_batch)));

    let choices = [None, Some(1), Some(2), Some(9)];
    let partial = [sparing(1).tasks().collect(), sparing(1).tasks_by_stage().collect()];
    for order in choices.into_iter().flat_map(|it| [tasks(2, it), by_stage(it)]).chain(partial) {
        assert!(gradients(order) == numbers(&whole, Some(&sums)));
    }
}

#[test]
fn a_sink_can_update_each_stage_as_soon_as_it_has_gone_backward() {
    struct Descend;

    impl<M: Module> Sink<M> for Descend {
        fn seed(&mut self, loss: Tensor<1>) -> Tensor<1> {
            loss
        }

        fn take(
            &mut self,
            _: Task,
            stage: M,
            gradients: &mut Gradients,
            _: &HashSet<ParamId>,
        ) -> M {
            descend(stage, gradients)
        }
    }

    fn descend<M: Module>(module: M, gradients: &mut Gradients) -> M {
        let own = GradientsParams::from_module(gradients, &module);
        SgdConfig::new().init().step(0.5, module, own)
    }

    let whole = chain();
    let mut gradients = loss(&whole, 0).backward();
    let expected = numbers(&descend(whole, &mut gradients), None);
    let updated = Executor::default().run(chain(), tasks(1, Some(2)), batch, &mut Descend);
    assert!(numbers(&updated, None) == expected && expected != numbers(&chain(), None));
}

/// Each rank's turns, as the micro batches that go forward and backward.
#[test]
fn a_pipeline_fills_and_then_takes_one_forward_and_one_backward() {
    let order = |own, later, micro_batches| {
        let schedule = Schedule { stages: STAGES, micro_batches, recompute: Some(2), spared: 0 };
        let letter = |Task { micro_batch, stage, action }| match action {
            Action::Forward(_) => format!("F{stage}.{micro_batch}"),
            Action::Recompute => format!("R{stage}.{micro_batch}"),
            Action::Backward => format!("B{stage}.{micro_batch}"),
        };
        schedule.tasks_of(own, later).map(letter).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(order(0..1, 2, 4), "F0.0 F0.1 F0.2 B0.0 F0.3 B0.1 B0.2 B0.3");
    assert_eq!(order(0..1, 3, 2), "F0.0 F0.1 B0.0 B0.1");
    // Stages 1 and 2 are one group, unless two ranks have them.
    assert_eq!(order(1..2, 2, 1), "F1.0 R1.0 B1.0");
    assert_eq!(order(2..4, 1, 2), "F2.0 F3.0 F2.1 F3.1 R3.0 B3.0 R2.0 B2.0 R3.1 B3.1 R2.1 B2.1");
}
