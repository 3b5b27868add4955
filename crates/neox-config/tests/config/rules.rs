//! The choice of update rule, and its hyperparameters.

use neox_config::RuleConfig;

use crate::{assert_error, flags, idle_keys, resolve, run_with};

/// A rule's name and its settings in their order, as in `Lion 0.9 0.99 0.1`. The last is its weight decay.
pub fn described(rule: RuleConfig) -> String {
    rule.settings().iter().fold(rule.name().to_owned(), |text, it| format!("{text} {:?}", it.value))
}

#[test]
fn each_rule_has_the_defaults_of_pytorch_and_bitsandbytes() {
    for (name, rule, lr) in [
        ("adam", "AdamW 0.9 0.999 1e-8 0.1", 1e-3),
        ("AdamW", "AdamW 0.9 0.999 1e-8 0.1", 1e-3),
        ("adam-l2", "Adam 0.9 0.999 1e-8 0.1", 1e-3),
        ("lion", "Lion 0.9 0.99 0.1", 1e-4),
        ("sgd", "SGD 0.0 0.0 0.1", 1e-3),
        ("rmsprop", "RMSprop 0.99 1e-8 0.1", 1e-2),
        ("adagrad", "Adagrad 1e-10 0.1", 1e-2),
        ("ademamix", "AdEMAMix 0.9 0.999 0.9999 5.0 0.0 0.0 1e-8 0.1", 1e-3),
        ("muon", "Muon 0.95 1.0 5.0 1.0 0.9 0.999 1e-8 0.1", 1e-3),
    ] {
        let run = run_with(&format!("optimizer=null quantization.optimizer={name}"));
        assert_eq!((&*described(run.optimizer.rule), run.schedule.lr), (rule, lr), "{name}");
    }
}

#[test]
fn every_hyperparameter_reaches_its_rule() {
    for (name, params, rule) in [
        ("adamw", "betas=[0.5,0.6] eps=0.25", "AdamW 0.5 0.6 0.25"),
        ("adam-l2", "betas=[0.5,0.6] eps=0.25", "Adam 0.5 0.6 0.25"),
        ("lion", "betas=[0.5,0.6]", "Lion 0.5 0.6"),
        ("sgd", "momentum=0.5 nesterov=true", "SGD 0.5 1.0"),
        ("sgd", "momentum=0 dampening=0", "SGD 0.0 0.0"),
        (
            "muon",
            "momentum=0.5 nesterov=false ns_steps=3 match_rms_adamw=false betas=[0.6,0.7] eps=0.25",
            "Muon 0.5 0.0 3.0 0.0 0.6 0.7 0.25",
        ),
        ("rmsprop", "alpha=0.5 eps=0.25", "RMSprop 0.5 0.25"),
        ("adagrad", "eps=0.25", "Adagrad 0.25"),
        (
            "ademamix",
            "betas=[0.5,0.6,0.7] alpha=8 eps=0.25",
            "AdEMAMix 0.5 0.6 0.7 8.0 0.0 0.0 0.25",
        ),
        (
            "ademamix",
            "betas=[0.5,0.6] t_alpha=10 t_beta3=20",
            "AdEMAMix 0.5 0.6 0.9999 5.0 10.0 20.0 1e-8",
        ),
    ] {
        let params: String =
            params.split(' ').map(|it| format!(" optimizer.params.{it}")).collect();
        let set = format!("optimizer=null weight_decay=0.75 quantization.optimizer={name}{params}");
        assert_eq!(idle_keys(&set), "", "{set}");
        assert_eq!(described(run_with(&set).optimizer.rule), format!("{rule} 0.75"));
    }
}

#[test]
fn a_groups_rule_has_its_own_defaults_and_the_runs_weight_decay() {
    let groups = "quantization: {groups: [{match: mlp, optimizer: Lion, lr_scale: 0.25}]}";
    let run =
        resolve(groups, &flags("optimizer.params.betas=[0.5,0.6] weight_decay=0.75")).unwrap();
    let group = &run.optimizer.groups[0];
    assert_eq!(
        (&*described(group.rule.unwrap()), group.lr_scale),
        ("Lion 0.9 0.99 0.75", Some(0.25))
    );
}

#[test]
fn upstreams_names_mean_the_same_in_both_keys() {
    for name in ["Adam", "LION", "sgd", "Muon"] {
        let ours = run_with(&format!("optimizer.type=null quantization.optimizer={name}"));
        assert_eq!(run_with(&format!("optimizer.type={name}")), ours, "{name}");
    }
    assert_eq!(run_with("optimizer.type=null"), run_with("optimizer.type=adam"));
}

#[test]
fn other_types_point_to_our_key() {
    let with_type = |name| resolve("", &flags(&format!("optimizer.type={name}")));
    for name in ["AdamW", "adam-l2", "rmsprop", "adagrad", "AdEMAMix"] {
        let parts = ["--set optimizer.type: ", name, "move it to `quantization.optimizer`"];
        assert_error(with_type(name), &parts);
    }
    for name in ["OneBitAdam", "sm3"] {
        assert_error(with_type(name), &[name, "not supported", "adam, lion, sgd or muon"]);
    }
}

#[test]
fn a_parameter_of_another_rule_is_refused_by_name() {
    for (choice, param, title) in [
        ("optimizer.type=adam", "momentum=0.9", "Adam"),
        ("optimizer.type=lion", "eps=1e-8", "Lion"),
        ("optimizer.type=sgd", "betas=[0.9,0.9]", "SGD"),
        ("optimizer.type=sgd", "amsgrad=false", "SGD"),
        ("quantization.optimizer=rmsprop", "momentum=0.9", "RMSprop"),
        ("quantization.optimizer=rmsprop", "t_alpha=5", "RMSprop"),
        ("quantization.optimizer=adagrad", "alpha=0.9", "Adagrad"),
        ("quantization.optimizer=ademamix", "nesterov=false", "AdEMAMix"),
    ] {
        let [chooser, name] = [choice, param].map(|set| set.split_once('=').unwrap().0);
        let message = format!(
            "--set optimizer.params.{name}: is not a parameter of {title}, from --set {chooser}"
        );
        assert_error(
            resolve("", &flags(&format!("{choice} optimizer.params.{param}"))),
            &[&message],
        );
    }
}

#[test]
fn an_override_keeps_shared_parameters_and_reports_the_rest() {
    let adam = "optimizer.params.betas=[0.5,0.6] optimizer.params.eps=0.25";
    let sgd = "optimizer.type=sgd optimizer.params.momentum=0.9";
    for (config, name, rule, idle) in [
        (adam, "sgd", "SGD 0.0 0.0 0.1", "{betas, eps}"),
        (adam, "lion", "Lion 0.5 0.6 0.1", "eps"),
        (adam, "adagrad", "Adagrad 0.25 0.1", "betas"),
        (sgd, "lion", "Lion 0.9 0.99 0.1", "momentum"),
        ("optimizer.params.adam_w_mode=true", "adam-l2", "Adam 0.9 0.999 1e-8 0.1", "adam_w_mode"),
    ] {
        let set = format!("{config} quantization.optimizer={name}");
        let run = run_with(&set);
        assert_eq!((&*described(run.optimizer.rule), run.schedule.lr), (rule, 0.01), "{set}");
        assert_eq!(idle_keys(&set), format!("optimizer.type, optimizer.params.{idle}"));
    }
}

#[test]
fn muon_refuses_adapters_and_endless_iterations() {
    let with = |set: &str| resolve("", &flags(&format!("optimizer.type=Muon {set}")));
    assert_error(with("quantization.lora.rank=8"), &["--set optimizer.type: ", "LoRA freezes"]);
    assert_error(with("optimizer.params.ns_steps=100"), &["ns_steps: must be below 100"]);
    assert_error(with("optimizer.params.ns_steps=0"), &["optimizer.params.ns_steps"]);
}
