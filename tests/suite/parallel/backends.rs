//! MPI and NCCL themselves.

use burn::tensor::{DType, Device};
use burn_lowbit::{Collective, Ranks};

use super::threads::expected;
use crate::support::*;

/// Buckets of mixed types, all under way at once. The values are such that every sum is exact.
fn check_collectives(ranks: &dyn Ranks, device: &Device, dtypes: &[DType], lengths: &[usize]) {
    let size = ranks.size();
    let operations = [Collective::Sum, Collective::SumPart, Collective::Gather];
    let inputs = |operation, len: usize| -> Vec<Vec<f32>> {
        let len = if operation == Collective::SumPart { len.next_multiple_of(size) } else { len };
        let input = |rank| (0..len).map(|index| ((index + 5 * rank) % 61) as f32 - 30.0).collect();
        (0..size).map(input).collect()
    };
    let kinds = || dtypes.iter().flat_map(|&dtype| lengths.iter().map(move |&len| (dtype, len)));
    let under_way = operations.map(|operation| {
        let own = kinds().map(|(dtype, len)| {
            let own = &inputs(operation, len)[ranks.rank()];
            tensor(own, [own.len()], dtype, device)
        });
        ranks.start(operation, own.collect())
    });
    for (operation, pending) in operations.into_iter().zip(under_way) {
        let results = pending();
        assert_eq!(results.len(), kinds().count());
        for (result, (dtype, len)) in results.iter().zip(kinds()) {
            let wanted = expected(operation, &inputs(operation, len), ranks.rank());
            assert!(
                result.dtype() == dtype && values(result) == wanted,
                "{operation:?} of {len} {dtype:?}"
            );
        }
    }
}

/// Starts itself again on three ranks, where it does the checking.
#[cfg(feature = "mpi")]
#[test]
fn mpi_moves_and_adds_as_it_should() {
    let world = lowbit_ranks::World::join().unwrap();
    let (ranks, flex) = (world.ranks(), Device::flex());
    if ranks.size() == 1 {
        let mut mpirun = std::process::Command::new("mpirun");
        mpirun.args(["--allow-run-as-root", "--oversubscribe", "-n", "3"]);
        let name = "parallel::backends::mpi_moves_and_adds_as_it_should";
        let output =
            mpirun.arg(std::env::current_exe().unwrap()).args(["--exact", name]).output().unwrap();
        let passed = String::from_utf8_lossy(&output.stdout).matches(" 1 passed;").count();
        assert!(output.status.success() && passed == 3, "{output:?}");
        return;
    }
    check_collectives(&*ranks, &flex, ALL_TYPES, &[1, 2, 1000, 4097]);
    // More than one round.
    check_collectives(&*ranks, &flex, &[DType::F32], &[7, 1_100_000, 5]);
    #[cfg(feature = "vulkan")]
    check_collectives(&*ranks, &Device::vulkan(Default::default()), &ALL_TYPES[..2], &[3, 1000]);

    // Any two of the first three terms would overflow FP16, or cancel the last digits.
    let terms = [[60_000.0, 2048.0], [60_000.0, 1.0], [-60_000.0, 1.0]][ranks.rank()];
    assert_eq!(values(&ranks.sum(tensor(&terms, [2], DType::F16, &flex))), [60_000.0, 2050.0]);

    let bytes = |rank: usize| vec![rank as u8; [0, 3_000_000, 10][rank]];
    assert!(ranks.exchange(bytes(ranks.rank())) == [0, 1, 2].map(bytes));
    let pair = world.group(ranks.rank() % 2);
    assert_eq!(pair.sum_numbers(&[ranks.rank() as f64 + 1.0]), [[4.0, 2.0][ranks.rank() % 2]]);
    assert_eq!(world.leave(None), [None, None, None]);
}

/// On up to four cards, each with a thread for its process. One card tests the calls and the streams.
#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs an NVIDIA GPU, and NCCL"]
fn nccl_moves_and_adds_as_it_should_on_cuda() {
    let cards = Device::enumerate(burn::tensor::DeviceType::Cuda).len().clamp(1, 4);
    println!("on {cards} cards");
    super::threads::on_grid([cards, 1], |host, _| {
        let device = Device::cuda(host.rank());
        for in_fp32 in [false, true] {
            let ranks = lowbit_kernels::over_nccl(host.clone(), &device, in_fp32).unwrap();
            check_collectives(&*ranks, &device, &ALL_TYPES[..2], &[1, 1000, 5_000_000]);
        }
    });
}

/// As much of 2 x 2 as there are cards for, with both groups' collectives under way at once.
#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs an NVIDIA GPU, and NCCL"]
fn a_model_trains_over_nccl_as_a_whole_one_on_cuda() {
    use burn_lowbit::Sharding;

    use super::{Setup, four_heads, sgd};

    let cards = Device::enumerate(burn::tensor::DeviceType::Cuda).len();
    let grid = [cards.clamp(1, 2), if cards >= 4 { 2 } else { 1 }];
    println!("as {grid:?} on {cards} cards");
    let setup = |device| Setup { model: four_heads(), config: sgd(), device, from: None };
    let devices: Vec<_> = (0..grid[0] * grid[1]).map(Device::cuda).collect();
    let (expected, _) = setup(&devices[0]).train([1, 1], Sharding::None, 2);
    super::threads::on_grid(grid, |replicas, shards| {
        let device = &devices[replicas.rank() * grid[1] + shards.rank()];
        let [replicas, shards] =
            [replicas, shards].map(|host| lowbit_kernels::over_nccl(host, device, false).unwrap());
        let mut parallel = burn_lowbit::Parallel::data(replicas, Sharding::Gradients);
        (parallel.tensor_group, parallel.most_shards) = (shards, 2);
        let (rank, mut figures) = (setup(device).rank(parallel), vec![]);
        (0..2).fold(rank, |rank, _| super::noted(rank.step(), &mut figures));
        assert_close(&figures, &expected, 2e-3, "losses and gradient norms");
    });
}
