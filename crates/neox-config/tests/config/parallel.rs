//! How a config is laid out over the ranks that there are.

use neox_config::{Config, Error, Run, Sources};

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
        (2, "model_parallel_size=2 use_qk_layernorm=true", [2, 1, 4, 8], "`use_qk_layernorm`"),
        (4, "pipe_parallel_size=4", [4, 1, 2, 8], "micro batches are cut to a size of 2"),
        (2, "zero_optimization.stage=3", [2, 1, 4, 16], "ZeRO stage 3"),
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
