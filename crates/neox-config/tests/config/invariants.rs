//! What holds of any config at all. The property tests and the fuzzer both check it.

use neox_config::{Config, Error, Run, Sources};

const NAME: &str = "any.yml";

/// Reads `text` with the overrides `set`, and says whether they make a run.
pub fn check(text: &str, set: Vec<String>) -> bool {
    let (data, tokenizer) = (vec!["corpus.txt".into()], Some("bytes".into()));
    let sources = Sources { set, data, tokenizer, ..Sources::default() };
    let Some(config) = accepted(Config::load_text(NAME, text, &sources)) else {
        return false;
    };
    accepted(config.generation());
    let Some(run) = accepted(config.run()) else {
        return false;
    };
    assert_usable(&run);

    // Checkpoints and comparisons keep a config as JSON.
    let stored = Config::load_text(NAME, &config.to_json().to_string(), &Sources::default());
    let again = stored.and_then(|config| config.run()).expect("its JSON makes a run");
    assert_eq!(Run { notes: Vec::new(), ..again }, Run { notes: Vec::new(), ..run });
    true
}

/// A refusal must say where the fault is.
fn accepted<T>(result: Result<T, Error>) -> Option<T> {
    let names_a_source = |message: String| {
        let sources = [NAME, "--set", "--data", "--tokenizer"];
        assert!(sources.iter().any(|source| message.contains(source)), "{message}");
    };
    result.map_err(|error| names_a_source(error.to_string())).ok()
}

/// What the trainer divides by, allocates by and multiplies weights with.
fn assert_usable(run: &Run) {
    let Run { model, batch, steps, schedule, .. } = run;
    let sizes = [model.layers, model.hidden, model.intermediate, batch.global(), batch.seq_length];
    assert!(sizes.iter().all(|size| (1..=i32::MAX as usize).contains(size)), "{sizes:?}");
    assert!(model.hidden % model.heads == 0 && model.heads % model.kv_heads == 0);
    assert!(batch.seq_length <= model.max_positions);
    assert!(model.padded_vocab(512) >= 512);
    assert!(steps.train > 0 && steps.eval_interval > 0 && steps.log_interval > 0);
    assert!(steps.train.checked_mul(run.batch.global() as u64).is_some());
    for update in [0, 1, steps.train / 2, steps.train] {
        let rate = schedule.rate(update);
        assert!((0.0..=schedule.lr * (1.0 + 1e-9)).contains(&rate), "{rate} at update {update}");
    }
}
