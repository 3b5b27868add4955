//! The keys of text generation.

use neox_config::{Config, Decoding, Error, Generation, Prompts, Sampling, Sources};

fn generation(yaml: &str) -> Result<Generation, Error> {
    Config::load_text("keys.yml", yaml, &Sources::default())?.generation()
}

#[test]
fn the_default_is_one_greedy_text_from_no_prompt() {
    let found = generation("load: run").unwrap();
    assert_eq!((found.prompts, found.samples, found.output), (Prompts::Unconditional, 1, None));
    assert_eq!((found.decoding.max_tokens, found.decoding.sampling), (64, Sampling::default()));
    assert_eq!(found.notes, [""; 0]);
}

#[test]
fn each_key_reaches_its_setting() {
    let yaml = "{temperature: 0.5, top_k: 3, top_p: 0.9, maximum_tokens: 7, seq_length: 9, seed: 2,
                 recompute: true, return_logits: true, iteration: 4, load: run,
                 repetition_penalty: 1.5, stop_strings: [a, 'b c'], generation_batch_size: 5}";
    let found = generation(yaml).unwrap();
    let expected = Decoding {
        max_tokens: 7,
        max_length: Some(9),
        sampling: Sampling { temperature: 0.5, top_k: 3, top_p: 0.9 },
        seed: 2,
        repetition_penalty: 1.5,
        stop_strings: vec!["a".to_owned(), "b c".to_owned()],
        batch_size: Some(5),
        recompute: true,
        return_logits: true,
    };
    assert_eq!(
        (found.decoding, found.iteration),
        (expected, Some(neox_config::StepChoice::Number(4)))
    );
    assert_eq!(generation(r#"stop_strings: "\n""#).unwrap().decoding.stop_strings, ["\n"]);
}

#[test]
fn an_input_file_chooses_the_mode_unless_one_is_named_and_idle_keys_are_listed() {
    let found = generation("{sample_input_file: in.txt, num_samples: 3}").unwrap();
    assert_eq!(found.prompts, Prompts::File("in.txt".into()));
    assert!(found.notes[0].ends_with(": num_samples"), "{:?}", found.notes);

    let found = generation("{sample_input_file: in.txt, text_gen_type: interactive}").unwrap();
    assert_eq!(found.prompts, Prompts::Interactive);
    assert!(found.notes[0].ends_with(": sample_input_file"), "{:?}", found.notes);
}

#[test]
fn a_bad_value_or_a_misspelt_key_is_named() {
    let cases = [
        ("text_gen_type: precompute", "\"precompute\" is not supported"),
        ("text_gen_type: input-file", "`sample_input_file` is needed"),
        ("top_p: 2", "`top_p` in keys.yml"),
        ("temperature: -1", "`temperature` in keys.yml"),
        ("prompt_end: ''", "`prompt_end` in keys.yml"),
        ("num_samples: 0", "`num_samples` in keys.yml"),
        ("repetition_penalty: 0", "`repetition_penalty` in keys.yml"),
        ("stop_strings: [a, '']", "`stop_strings` in keys.yml"),
        ("stop_strings: [13]", "`stop_strings` in keys.yml"),
        ("generation_batch_size: 0", "`generation_batch_size` in keys.yml"),
        ("temprature: 1", "`temperature`"),
    ];
    for (yaml, words) in cases {
        let message = generation(yaml).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}
