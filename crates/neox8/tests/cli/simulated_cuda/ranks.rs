//! Several ranks, each with a simulated card.

use super::*;
use crate::parallel::layouts::{BOUNDS, Layout, ON_HOST, ZERO_3, flags, set};

const STEPS: &str = "--set train_iters=3 --set train_batch_size=4 --set zero_optimization.stage=2";

fn train_on_two(cards: &'static str, carrier: &str) -> (Machine, u64) {
    let machine = Machine::new(cards);
    machine.project.run(&format!("{TRAIN} {STEPS} --out one"));
    let mpirun = machine.project.mpirun(2, &format!("{TRAIN} {STEPS} --device cuda --out two"));
    assert_names(&finish(&mut machine.prepare(mpirun), 0).stderr, &[carrier]);
    machine.assert_follows("two", "one");
    let collectives =
        machine.take_counts().iter().map(|it| it["collectives"].as_u64().unwrap()).sum();
    (machine, collectives)
}

#[test]
#[ignore = "needs the simulated device"]
fn two_ranks_train_over_nccl() {
    assert!(train_on_two("a100,a100", "over NCCL").1 >= 2 * 3);
}

#[test]
#[ignore = "needs the simulated device"]
fn two_ranks_on_one_card_divide_its_memory_and_leave_nccl_alone() {
    let (machine, collectives) = train_on_two("t4", "it needs a card for each rank");
    assert_eq!(collectives, 0);
    let large = format!("{TRAIN} --device cuda --set hidden_size=4096 --set num_layers=12");
    let refusal = finish(&mut machine.prepare(machine.project.mpirun(2, &large)), 2).stderr;
    assert_names(&refusal, &["each of the 2 ranks on cuda:0 has 7.50 GiB"]);
}

#[test]
#[ignore = "needs the simulated device"]
fn two_ranks_with_a_card_each_divide_the_hosts_memory() {
    let machine = Machine::new("h100,h100");
    let size =
        set("hidden_size=8192 num_attention_heads=64 num_layers=2000 checkpoint_activations=true");
    let line = format!("{TRAIN} --device cuda {size} {}", set(ON_HOST));
    let refusal = finish(&mut machine.prepare(machine.project.mpirun(2, &line)), 2).stderr;
    assert_names(
        &refusal,
        &["TiB in each rank to the host", "each of the 2 ranks on this machine has"],
    );
}

fn follows_over_nccl(layout: Layout) {
    let (project, train) = Project::with_examples();
    let machine = Machine { project, cards: "t4,t4,t4,t4,t4,t4,t4,t4" };
    machine.install("lib", &[&DRIVER[..], &["libcublasLt.so.12", "libnccl.so.2"]].concat());
    let (ranks, flags) = flags(layout);
    let train = format!(
        "{train} {flags} --set fp16=null --set use_bnb_optimizer=false --set num_layers=2 --set train_iters=3 \
         --set gradient_accumulation_steps=1"
    );
    machine.project.run(&format!("{train} --out one"));
    let mpirun = machine
        .project
        .mpirun(ranks, &format!("{} --out many", train.replace("--device cpu", "--device cuda")));
    assert_names(&finish(&mut machine.prepare(mpirun), 0).stderr, &["over NCCL"]);
    let gaps = machine.project.gaps("many", "one");
    println!("{}: loss {:.1e}, gradient norm {:.1e}", machine.cards, gaps[0], gaps[1]);
    assert!(gaps[0] < BOUNDS[0] && gaps[1] < BOUNDS[1], "{gaps:?}");
}

#[test]
#[ignore = "needs the simulated device"]
fn zero_3_follows_one_process_over_nccl() {
    follows_over_nccl(([1, 1, 2], ZERO_3));
}

#[test]
#[ignore = "needs the simulated device"]
fn an_offloaded_pipeline_follows_one_process_over_nccl() {
    follows_over_nccl(([2, 1, 2], ON_HOST));
}

#[test]
#[ignore = "needs the simulated device"]
fn pipeline_tensor_and_data_ranks_follow_one_process_over_nccl() {
    follows_over_nccl(([2, 2, 2], "zero_optimization.stage=1"));
}

#[test]
#[ignore = "needs the simulated device"]
fn a_card_that_hangs_in_nccl_ends_the_run_and_is_named() {
    let machine = Machine::new("t4,t4");
    let train = "train tiny.yml --device cuda --set num_layers=1 --set checkpoint_factor=1 --out run \
                 --set zero_optimization.stage=2 --set train_iters=9";
    let mut mpirun =
        machine.prepare(machine.project.mpirun(2, &format!("{train} --rank-timeout 15")));
    let stderr = finish(mpirun.env("SIMULATED_CUDA_PLANT", "hung-card"), 1).stderr;
    assert_names(&stderr, &["error: rank 0: rank 1 has kept the others waiting for 15 s"]);
    let resumed = machine.project.run(&train.replace("cuda", "cpu")).stderr;
    assert_names(&resumed, &["resumed from"]);
}
