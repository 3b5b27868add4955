//! How a config is laid out over the ranks that there are.

use neox_config::{Config, Error, Place, Run, Sources};

const YAML: &str = "{num_layers: 2, hidden_size: 96, num_attention_heads: 12, seq_length: 8,
    max_position_embeddings: 8, optimizer: {type: Adam, params: {lr: 1e-3}}, train_iters: 10,
    train_micro_batch_size_per_gpu: 4, gradient_accumulation_steps: 2}";

fn config(ranks: u32, settings: &str) -> Config {
    let (data, tokenizer) = (vec!["unused".into()], Some("bytes".to_owned()));
    let set = settings.split_whitespace().map(str::to_owned).collect();
    let config =
        Config::load_text("a.yml", YAML, &Sources { set, data, tokenizer, ..Sources::default() });
    config.unwrap().with_ranks(ranks.try_into().unwrap())
}

/// Replicas, parts, the micro batch and the global batch.
fn layout(Run { parallel, batch, .. }: &Run) -> [usize; 4] {
    [parallel.replicas, parallel.shards, batch.micro, batch.global()]
}

#[test]
fn ranks_go_to_the_model_first_and_count_in_the_batch_as_upstream() -> Result<(), Error> {
    for (ranks, settings, expected, note) in [
        (4, "zero_optimization.stage=2", [4, 1, 4, 32], ""),
        (8, "model_parallel_size=2", [4, 2, 4, 32], ""),
        (4, "train_batch_size=64 gradient_accumulation_steps=null", [4, 1, 4, 64], ""),
        (2, "global_num_gpus=8", [2, 1, 4, 64], "8 data-parallel ranks (`global_num_gpus`)"),
        (2, "model_parallel_size=4", [1, 2, 4, 8], "4 model-parallel ranks"),
        (8, "model_parallel_size=8", [2, 4, 4, 8], "12 heads do not divide evenly"),
        (2, "model_parallel_size=2 use_qk_layernorm=true", [1, 2, 4, 8], ""),
        (2, "model_parallel_size=2 num_kv_heads=1", [1, 2, 4, 8], ""),
        (8, "pipe_parallel_size=2 model_parallel_size=2", [2, 2, 4, 16], ""),
        (4, "pipe_parallel_size=4", [2, 1, 4, 8], "each needs a block"),
        (4, "pipe_parallel_size=3", [4, 1, 2, 8], "micro batches are cut to a size of 2"),
        (2, "pipe_parallel_size=2 quantization.update=in_backward", [2, 1, 4, 8], "backward pass"),
        (2, "zero_optimization.stage=3", [2, 1, 4, 16], ""),
        (1, "zero_optimization.stage=3", [1, 1, 4, 8], "ZeRO stage 3"),
    ] {
        let run = config(ranks, settings).run()?;
        assert_eq!(layout(&run), expected, "{settings}");
        let notes = run.notes.concat();
        assert!(notes.contains(note) && notes.is_empty() == note.is_empty(), "{settings}: {notes}");
    }
    Ok(())
}

#[test]
fn a_resumed_run_keeps_its_global_batch_unless_the_config_gives_another() -> Result<(), Error> {
    assert_eq!(layout(&config(2, "").with_batch_ranks(4).run()?), [2, 1, 4, 32]);
    assert_eq!(layout(&config(2, "global_num_gpus=2").with_batch_ranks(4).run()?), [2, 1, 4, 16]);
    let message = config(3, "").with_batch_ranks(4).run().unwrap_err().to_string();
    assert!(
        message.starts_with("`global_num_gpus`")
            && message.contains("3 data-parallel ranks cannot share a step of 32"),
        "{message}"
    );
    Ok(())
}

#[test]
fn the_vocabulary_and_the_optimizers_blocks_do_not_follow_the_ranks() -> Result<(), Error> {
    for ranks in [1, 2, 4] {
        let run = config(ranks, "model_parallel_size=4").run()?;
        assert_eq!((run.model.vocab_multiple, run.parallel.most_shards), (512, 4));
    }
    Ok(())
}

#[test]
fn a_pipeline_is_cut_by_work_unless_the_config_names_another_measure() -> Result<(), Error> {
    // A block has 112,000 weights, and 3,500 rows of the token table have as many as three.
    let cuts = |ranks, vocab, method: &str| -> Result<Vec<_>, Error> {
        let settings =
            format!("num_layers=9 pipe_parallel_size={ranks} pipe_partition_method={method}");
        let stages = config(ranks, &settings).run()?.pipeline_stages(vocab);
        assert!(stages.windows(2).all(|it| it[0].end == it[1].start) && stages[0].start == 0);
        Ok(stages.into_iter().map(|it| it.end).collect())
    };
    assert_eq!(cuts(3, 3500, "null")?, [5, 9, 11]);
    assert_eq!(cuts(3, 3500, "Parameters")?, [3, 8, 11]);
    assert_eq!(cuts(3, 3500, "type:transformer|mlp")?, [4, 7, 11]);
    assert_eq!(cuts(2, 3500, "type:Transformer|embed")?, [5, 11]);
    assert_eq!(cuts(4, 100_000, "work")?, [4, 7, 10, 11]);
    assert_eq!(cuts(4, 3500, "uniform")?, [2, 5, 8, 11]);
    assert_eq!(cuts(9, 100_000, "parameters")?.len(), 9);
    for (method, words) in [("profile", "neox8 takes work"), ("type:(", "no regular expression")] {
        let message = cuts(2, 3500, method).unwrap_err().to_string();
        assert!(message.contains("pipe_partition_method") && message.contains(words), "{message}");
    }
    Ok(())
}

#[test]
fn offload_goes_by_deepspeeds_keys_old_and_new() -> Result<(), Error> {
    let run = |settings: &str| {
        let keys: Vec<_> =
            settings.split(' ').map(|it| format!("zero_optimization.{it}")).collect();
        config(2, &keys.join(" ")).run()
    };
    for (settings, weights, state, stage) in [
        ("cpu_offload=true stage=2", Place::Device, Place::Host, 2),
        ("cpu_offload=true offload_optimizer.device=none", Place::Device, Place::Device, 0),
        ("cpu_offload_params=true", Place::Host, Place::Device, 3),
        (
            "offload_param.device=NVMe offload_param.nvme_path=a",
            Place::File("a".into()),
            Place::Device,
            3,
        ),
    ] {
        let Run { offload, parallel, .. } = run(settings)?;
        assert_eq!((offload.weights, offload.state, parallel.zero_stage), (weights, state, stage));
    }
    let message = run("offload_optimizer.device=nvme").unwrap_err().to_string();
    assert!(message.contains("set `zero_optimization.offload_optimizer.nvme_path`"), "{message}");
    Ok(())
}
