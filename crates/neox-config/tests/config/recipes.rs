//! Recipes, and how their keys yield to others.

use std::num::NonZeroU32;

use neox_config::{
    Base, Config, DataSets, Fit, Precision, Run, Sources, Steps, Survey, recipe_names,
};
use serde_json::json;

use crate::{assert_error, flags};

const SHAPE: &str = "num_layers=2 hidden_size=100 num_attention_heads=4 max_position_embeddings=32";
const FINETUNE: &str = include_str!("../../configs/finetune.yml");

fn sources(set: &str) -> Sources {
    Sources { recipe: Some("finetune".to_owned()), ..flags(&format!("{SHAPE} {set}")) }
}

/// The recipe under a `file` and the command line.
#[track_caller]
fn config(file: &str, set: &str) -> Config {
    Config::load_text("my.yml", file, &sources(set)).unwrap()
}

/// It has 60 steps if it goes by epochs. No key of the recipe may be reported as idle.
#[track_caller]
fn run(config: &Config) -> Run {
    let run = config.with_survey(Survey { steps: Some(60), ..Survey::default() }).run().unwrap();
    assert!(!run.notes.concat().contains("without effect"), "{:?}", run.notes);
    run
}

#[test]
fn every_recipe_is_its_file() {
    for name in recipe_names() {
        let tuning = flags(&format!("{SHAPE} finetune=true"));
        let named = Sources { recipe: Some(name.to_owned()), ..tuning.clone() };
        let named = Config::load(&named).unwrap();
        let file = format!("{}/configs/{name}.yml", env!("CARGO_MANIFEST_DIR"));
        let filed = Config::load(&Sources { files: vec![file.into()], ..tuning }).unwrap();
        assert_eq!((filed.recipe(), filed.to_json()), (Some(name), named.to_json()));
        assert_eq!(filed.origin("warmup"), format!("`warmup` of the {name} recipe"));
    }
    assert_error(Config::load(&sources("recipe=lorra")), &["--set recipe", "finetune", "lora"]);
}

#[test]
fn from_random_weights_a_file_keeps_the_keys_that_it_shares_with_lean() {
    let file = "recipe: lean\nweight_decay: 0.01\noptimizer: {params: {betas: [0.9, 0.95]}}";
    let keys = Config::load_text("my.yml", file, &flags(SHAPE)).unwrap().to_json();
    assert_eq!(keys["weight_decay"], 0.01);
    assert_eq!(keys["optimizer"], json!({ "params": { "betas": [0.9, 0.95] } }));
    assert!(keys["quantization"]["weights"] == "int8" && keys["warmup"].is_null());
}

#[test]
fn only_a_model_without_files_implies_a_recipe() {
    let from = Some(Base { name: "base".to_owned(), revision: None, step: None });
    let sources = Sources { from, ..flags("") };
    assert_eq!(Config::load(&sources).unwrap().recipe(), Some("finetune"));
    assert_eq!(Config::load_text("my.yml", "seed: 1", &sources).unwrap().recipe(), None);
    assert_eq!(Config::load(&flags("")).unwrap().recipe(), None);
}

#[test]
fn the_rate_follows_the_width_and_intervals_the_length() {
    let Run { schedule, steps, .. } = run(&config("", "base_lr=0.25"));
    assert_eq!((schedule.lr, steps.eval_interval, steps.log_interval), (0.25, 10, 3));
    assert_eq!(run(&config("", "base_lr=0.25 hidden_size=4096")).schedule.lr, 0.0625);
    assert_eq!(steps.eval_batches, Steps::ALL_BATCHES);
    let steps = run(&config("eval_interval: 7", "log_interval=9")).steps;
    assert_eq!((steps.eval_interval, steps.log_interval), (7, 9));
}

#[test]
fn plain_text_has_its_own_rate_unless_another_is_given() {
    let rate = |set, is_plain_text| {
        let survey = Survey { is_plain_text, ..Survey::default() };
        config("", set).with_survey(survey).run().unwrap().schedule.lr
    };
    assert!(rate("", true) < rate("", false));
    assert_eq!(rate("base_lr_for_text=0.5", true), 0.5);
    assert_eq!(rate("base_lr_for_text=0.5", false), rate("", false));
    assert_eq!([rate("base_lr=0.25", true), rate("optimizer.params.lr=0.25", true)], [0.25; 2]);
}

#[test]
fn one_key_of_a_block_keeps_the_others() {
    let usual = run(&config("", "")).optimizer;
    for (file, set) in [("optimizer: {params: {lr: 0.5}}", ""), ("", "optimizer.params.lr=0.5")] {
        let run = run(&config(file, set));
        assert_eq!((run.schedule.lr, &run.optimizer), (0.5, &usual));
    }
}

#[test]
fn steps_and_epochs_go_by_the_strongest_source() {
    let copy = FINETUNE.replace("train_epochs: auto", "train_epochs: 5");
    for (file, set, expected) in [
        ("", "train_iters=500", (500, None)),
        ("train_iters: 7", "", (7, None)),
        ("", "train_iters=null train_epochs=2", (60, Some(2))),
        ("train_iters: 7", "train_epochs=2", (60, Some(2))),
        (&copy, "", (60, Some(5))),
        (&copy, "train_iters=500", (500, None)),
        (&format!("{FINETUNE}train_iters: 7"), "", (7, None)),
    ] {
        let steps = run(&config(file, set)).steps;
        assert_eq!((steps.train, steps.epochs), expected, "{set}");
    }
}

#[test]
fn the_batch_grows_to_what_its_given_factors_need() {
    let (micro, accumulation) = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps");
    for (set, ranks, expected) in [
        (String::new(), 1, (1, 4)),
        (String::new(), 3, (1, 6)),
        (String::new(), 16, (1, 16)),
        (format!("{micro}=2"), 1, (2, 4)),
        (format!("{micro}=3"), 1, (3, 6)),
        (format!("{micro}=8"), 2, (8, 16)),
        (format!("{accumulation}=2"), 1, (2, 4)),
        (format!("{accumulation}=32"), 1, (1, 32)),
        (format!("{micro}=1 {accumulation}=2"), 1, (1, 2)),
        ("train_batch_size=5".to_owned(), 1, (1, 5)),
    ] {
        let config = config("", &set).with_ranks(NonZeroU32::new(ranks).unwrap());
        let batch = run(&config.with_fit(Fit { micro: 1, recomputed: 0 })).batch;
        assert_eq!((batch.micro, batch.global()), expected, "{set} on {ranks}");
    }
}

#[test]
fn any_precision_and_any_optimizer_take_the_recipes_place() {
    for (file, set, expected) in [
        ("precision: bfloat16", "", Precision::Bf16),
        ("bf16: {enabled: true}", "", Precision::Bf16),
        ("fp16: null", "", Precision::Fp32),
        ("", "precision=fp32", Precision::Fp32),
        ("", "fp16.enabled=false", Precision::Fp32),
        ("", "fp16=null precision=bfloat16", Precision::Bf16),
    ] {
        assert_eq!(run(&config(file, set)).precision, expected, "{file}{set}");
    }
    for set in ["optimizer.type=sgd", "optimizer.type=lion", "quantization.optimizer=ademamix"] {
        let alone = crate::run_with(&format!("weight_decay=0.01 {set}")).optimizer.rule;
        assert_eq!(run(&config("", set)).optimizer.rule, alone, "{set}");
    }
}

#[test]
fn other_held_out_data_takes_the_place_of_the_split() {
    let valid_data = vec!["a.txt".into(), "b.txt".into()];
    let data = run(&Config::load(&Sources { valid_data, ..sources("") }).unwrap()).data;
    assert!(matches!(data.sets, DataSets::Split { shares: [1.0, 0.0, 0.0], .. }));
    assert_eq!(data.valid_paths.len(), 2);
    let blend = run(&config("", "data_path=null train_data_paths=[a,b]")).data;
    assert!(matches!(blend.sets, DataSets::Lists { .. }));
    let limit = |set| run(&config("", set)).data.split_limit;
    assert!(limit("").is_some() && limit("split=8,2").is_none());
}

#[test]
fn later_settings_act_as_if_they_had_been_there_at_once() {
    let settings = ["train_iters=5", "optimizer.type=sgd", "fp16=null", "recipe=lora"];
    let later = config("", "").with_settings(&settings).unwrap();
    assert_eq!(later.to_json(), config("", &settings.join(" ")).to_json());
}

#[test]
fn a_run_keeps_the_recipe_that_it_recorded_under_its_explicit_keys() {
    let today = config("", "weight_decay=0.5");
    let mut recorded = today.recipe_keys().unwrap().clone();
    recorded.extend([("warmup".to_owned(), json!(0.5)), ("weight_decay".to_owned(), json!(0))]);
    recorded.remove("early_stopping_patience");
    let resumed = run(&today.with_recipe_of(Some(&recorded), &json!({}), false).unwrap());
    assert_eq!((resumed.schedule.warmup_steps, resumed.steps.patience), (30.0, None));
    assert_eq!(resumed.optimizer, run(&today).optimizer);

    let other = config("", "recipe=lora");
    assert_eq!(
        other.with_recipe_of(Some(&recorded), &json!({}), false).unwrap().to_json(),
        other.to_json()
    );
}

#[test]
fn dpo_takes_the_place_of_an_implied_recipe_and_divides_data_as_that_does() {
    let from = Some(Base { name: "base".to_owned(), revision: None, step: None });
    let implied = |set| Config::load(&Sources { from: from.clone(), ..flags(set) }).unwrap();
    assert_eq!(implied("train_impl=dpo").recipe(), Some("dpo"));
    assert_eq!(implied("").for_dpo().unwrap().recipe(), Some("dpo"));
    assert_eq!(config("", "train_impl=dpo").recipe(), Some("finetune"));
    let rate = |set: &str| run(&config("", &format!("train_impl=dpo {set}"))).schedule.lr;
    assert!(rate("") == rate("recipe=dpo") && rate("") < run(&config("", "")).schedule.lr / 10.0);
    assert!(
        rate("recipe=lora") == rate("recipe=dpo quantization.lora.rank=4")
            && rate("recipe=lora") > rate("")
    );
    assert_eq!(rate("recipe=lora base_lr=0.25"), 0.25);

    // The data has been divided by the time that it turns out to be preferences.
    let [usual, dpo] = ["", "recipe=dpo"].map(|set| run(&config("", set)));
    assert_eq!(usual.steps.eval_batches, dpo.steps.eval_batches);
    assert_eq!(neox_config::Data { packing: dpo.data.packing, ..usual.data }, dpo.data);
}
