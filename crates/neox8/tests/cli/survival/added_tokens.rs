//! A fine-tune by the first release, which dropped its base's added tokens and end token.

use std::fs;
use std::path::Path;

use neox_data::Tokenizer;

use super::copy;
use crate::{Project, assert_names};

const RESUME: &str = "train tune.yml --from chat --out run";

fn project() -> Project {
    let project = Project::new();
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/added-tokens-v1");
    copy(&stored, project.0.path());
    project
}

/// The ids of a prompt, and the end token, by the tokenizer of one of the run's checkpoints.
fn tokens(project: &Project, step: u64) -> (Vec<u32>, u32) {
    let path = project.path(&format!("run/global_step{step}/tokenizer.json"));
    let tokenizer = Tokenizer::from_json_file(&path).unwrap();
    (tokenizer.encode("<|user|>ab").unwrap(), tokenizer.eod())
}

#[test]
fn it_goes_on_with_the_whole_tokenizer_of_its_base_and_says_so() {
    let project = project();
    assert_eq!(tokens(&project, 2), (vec![3], 0));
    assert_names(&project.run(RESUME).stderr, &["resumed from", "tokenizer"]);
    assert_eq!(tokens(&project, 4), (vec![5, 3], 6));
}

#[test]
fn without_its_base_it_goes_on_with_the_tokenizer_that_it_stored() {
    let project = project();
    fs::rename(project.path("chat"), project.path("elsewhere")).unwrap();
    // With the folder gone, its name could be one on the hub.
    let mut resume = project.command(RESUME);
    crate::finish(resume.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", project.path("hub")), 0);
    assert_eq!(tokens(&project, 4), (vec![3], 0));
}

#[test]
fn its_prompts_stay_joined_to_their_completions_though_its_base_has_a_chat_template() {
    let [without, with] = [project(), project()];
    let template = "{% for turn in messages %}<|user|>{{ turn.content }}<|end|>{% endfor %}";
    with.write("chat/chat_template.jinja", template);
    let [expected, found] = [&without, &with].map(|project| {
        project.run(RESUME);
        (project.tensors("run"), project.run("eval run --data examples.jsonl --device cpu").stdout)
    });
    assert!(found == expected);
}
