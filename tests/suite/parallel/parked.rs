//! Weights that wait in shards, in a file or on other ranks of a pipeline.

use std::cell::Cell;

use super::*;

on_every_backend!(every_way_to_hold_less_follows_one_process_at_once);

const ALONE: Layout = Layout { grid: [1, 1], sharding: Sharding::None, cuts: &[], offloads: false };
const SHARDED: Layout = Layout { grid: [3, 1], sharding: Sharding::Weights, ..ALONE };
const OFFLOADED: Layout = Layout { offloads: true, ..ALONE };
const CHAINED: Layout = Layout { cuts: &[2], ..ALONE };

/// Its matrices are large enough to be parked, and three replicas have unequal shards of them.
fn wide() -> Model {
    Model { layers: 2, hidden: 64, intermediate: 200, tied_head: true, ..four_heads() }
}

fn every_way_to_hold_less_follows_one_process_at_once(target: &Target) {
    let model = Model { layers: 1, ..wide() };
    let setup = Setup { model, config: sgd(), device: &target.device, from: None };
    assert_follows(&setup, &[Layout { grid: [2, 1], cuts: &[2], ..OFFLOADED }]);
}

#[test]
fn shards_files_and_pipelines_follow_one_process() {
    let layouts = [
        SHARDED,
        OFFLOADED,
        Layout { grid: [2, 2], ..SHARDED },
        Layout { cuts: &[1, 2, 3], ..ALONE },
        Layout { grid: [2, 2], sharding: Sharding::State, ..CHAINED },
        Layout { cuts: &[2, 3], ..SHARDED },
    ];
    for model in [wide(), Model { tied_head: false, positions: Positions::Learned, ..wide() }] {
        assert_follows(
            &Setup { model, config: sgd(), device: &Device::flex(), from: None },
            &layouts,
        );
    }
}

#[test]
fn parked_weights_are_updated_in_the_backward_pass_too() {
    let setup = Setup { model: wide(), config: sgd(), device: &Device::flex(), from: None };
    let (figures, whole) = setup.train_by(Rank::step_in_backward, ALONE, 2);
    for layout in [SHARDED, OFFLOADED] {
        let (ours, saved) = setup.train_by(Rank::step_in_backward, layout, 2);
        assert_close(&ours, &figures, 1e-6, &format!("{layout:?}"));
        assert_same_tensors(&saved, &whole, &format!("{layout:?}"));
    }
}

/// Two replicas have one sum of gradients, and every copy of a whole matrix has the same random stream.
#[test]
fn updates_of_whole_matrices_have_the_same_bits_when_all_that_they_take_is_in_shards() {
    let lean = LowbitConfig::new(AdamWConfig::new()).with_weights(WeightFormat::Int8);
    let muon = LowbitConfig::new(MuonConfig::new()).with_state(StateFormat::Float32);
    let vectors = burn::module::ParamGroup::from_predicate("bias");
    for config in [lean.clone(), lean.with_second_moment(SecondMoment::Factored), muon] {
        let mut config = config.with_monitor(Some(MonitorConfig::new()));
        config.groups.push(Group::new(vectors.clone()).with_state(Some(StateFormat::Float32)));
        let model = Model { tied_head: false, ..wide() };
        let setup = Setup { model, config, device: &Device::flex(), from: None };
        let one_each = |rank: Rank| rank.step_of(1);
        let train = |layout| setup.train_by(one_each, Layout { grid: [2, 1], ..layout }, 2).1;
        let whole = train(ALONE);
        for layout in [SHARDED, OFFLOADED, CHAINED] {
            let saved = train(layout);
            assert!(saved.state == whole.state && saved.weights == whole.weights, "{layout:?}");
        }
    }
}

#[test]
fn state_goes_to_smaller_blocks_for_more_shards_and_stays_in_them() {
    let config = LowbitConfig::new(AdamWConfig::new()).with_min_quantized_len(1024);
    let model = Model { layers: 1, ..wide() };
    let fresh = Setup { model, config, device: &Device::flex(), from: None };
    let unsplit = |from: &Setup, steps| {
        let mut rank = from.rank(Parallel::default());
        let mut figures = Vec::new();
        for _ in 0..steps {
            rank = noted(rank.step(), &mut figures);
        }
        (figures, rank.saved())
    };
    let blocks = |saved: &Saved| {
        ["attention.dense", "mlp.dense_4h_to_h"].map(|layer| {
            let saved =
                saved.header.parameters[&format!("layers.0.{layer}.weight")].clone().unwrap();
            (saved.state.bits(), saved.block_size)
        })
    };
    let ((_, saved), (figures, _)) = (unsplit(&fresh, 1), unsplit(&fresh, 3));
    assert_eq!(blocks(&saved), [(8, 256); 2]);
    let resumed = Setup { from: Some(&saved), ..fresh };
    let (ours, split) = resumed.train([1, 2], Sharding::None, 2);
    assert_close(&ours, &figures[2..], 1e-5, "on two shards");
    assert_eq!(blocks(&split), [(8, 32), (32, 256)]);
    assert!(unsplit(&Setup { from: Some(&split), ..resumed }, 0).1 == split);
}

/// A graph that held its weights would bring the whole model back together.
#[test]
fn a_stage_is_gathered_once_each_way_and_no_graph_holds_it() {
    #[derive(Debug)]
    struct Counting(Arc<dyn Ranks>);

    thread_local! {
        /// Another handle to all that has been gathered, bucket by bucket.
        static GATHERED: Cell<Vec<Vec<Tensor<1>>>> = Cell::default();
    }

    impl Ranks for Counting {
        fn rank(&self) -> usize {
            self.0.rank()
        }

        fn size(&self) -> usize {
            self.0.size()
        }

        fn start(&self, operation: Collective, bucket: Vec<Tensor<1>>) -> Pending {
            let results = self.0.start(operation, bucket)();
            if operation == Collective::Gather {
                let mut gathered = GATHERED.take();
                let held = gathered.iter().filter(|it| !it.iter().all(Tensor::can_mut)).count();
                assert!(held < 2, "{held} stages are held as another comes");
                gathered.push(results.clone());
                GATHERED.set(gathered);
            }
            Box::new(|| results)
        }

        fn exchange(&self, bytes: Vec<u8>) -> Vec<Vec<u8>> {
            self.0.exchange(bytes)
        }
    }

    let model = Model { layers: 4, ..wide() };
    let setup = Setup { model, config: sgd(), device: &Device::flex(), from: None };
    let counts = Layout { grid: [2, 1], ..SHARDED }.on_each(|mut parallel| {
        parallel.replicas = Arc::new(Counting(parallel.replicas));
        // The first step recomputes, and the second does not.
        let (rank, _) = setup.rank(parallel).step_of(1);
        let first = GATHERED.take().len();
        rank.step_of(1);
        [first, GATHERED.take().len()]
    });
    assert_eq!(counts, [[6 + 4; 2]; 2]);
}

#[test]
fn a_pipeline_refuses_what_it_cannot_sum() {
    let setup = Setup { model: wide(), config: sgd(), device: &Device::flex(), from: None };
    let errors = Layout { cuts: &[1, 2], ..ALONE }.on_each(|parallel| {
        let everywhere = burn::nn::LinearConfig::new(8, 4).init(&Device::flex().autodiff());
        let tied = sgd().init_parallel(everywhere, parallel.clone()).unwrap_err().to_string();
        let Rank { model, mut optimizer, .. } = setup.rank(parallel);
        let sums = optimizer.begin_step(1);
        (tied, optimizer.step_in_backward(0.1, &model, sums).finish(model).unwrap_err().to_string())
    });
    for (tied, in_backward) in errors {
        assert!(tied.contains("`weight` is on the ranks [0, 1, 2] of a pipeline"), "{tied}");
        assert!(in_backward.contains("a pipeline has no stage's whole gradient"), "{in_backward}");
    }
}
