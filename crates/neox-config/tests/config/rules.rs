//! The choice of update rule, and its hyperparameters.

use neox_config::Rule;

use crate::{assert_error, flags, idle_keys, resolve, run_with};

/// The rule `name`, which must use all the `KEY=VALUE` pairs that `params` lists between spaces.
fn rule(name: &str, params: &str) -> Rule {
    let params = params.split(' ').map(|param| format!("optimizer.params.{param} "));
    let set = format!("optimizer=null quantization.optimizer={name} {}", String::from_iter(params));
    assert_eq!(idle_keys(&set), "", "{set}");
    run_with(&set).optimizer.rule
}

#[test]
fn each_rule_has_the_defaults_of_pytorch_and_bitsandbytes() {
    let (betas, epsilon) = ([0.9, 0.999], 1e-8);
    let ademamix = Rule::AdEMAMix {
        betas: [0.9, 0.999, 0.9999],
        alpha: 5.0,
        epsilon,
        alpha_warmup: 0,
        beta3_warmup: 0,
    };
    for (name, rule, lr) in [
        ("adam", Rule::AdamW { betas, epsilon }, 1e-3),
        ("AdamW", Rule::AdamW { betas, epsilon }, 1e-3),
        ("adam-l2", Rule::Adam { betas, epsilon }, 1e-3),
        ("lion", Rule::Lion { betas: [0.9, 0.99] }, 1e-4),
        ("sgd", Rule::Sgd { momentum: 0.0, nesterov: false }, 1e-3),
        ("rmsprop", Rule::RmsProp { alpha: 0.99, epsilon }, 1e-2),
        ("adagrad", Rule::Adagrad { epsilon: 1e-10 }, 1e-2),
        ("ademamix", ademamix, 1e-3),
    ] {
        let run = run_with(&format!("optimizer=null quantization.optimizer={name}"));
        assert_eq!((run.optimizer.rule, run.schedule.lr), (rule, lr), "{name}");
    }
}

#[test]
fn every_hyperparameter_reaches_its_rule() {
    let (betas, epsilon) = ([0.5, 0.6], 0.25);
    assert_eq!(rule("adamw", "betas=[0.5,0.6] eps=0.25"), Rule::AdamW { betas, epsilon });
    assert_eq!(rule("adam-l2", "betas=[0.5,0.6] eps=0.25"), Rule::Adam { betas, epsilon });
    assert_eq!(rule("lion", "betas=[0.5,0.6]"), Rule::Lion { betas });
    assert_eq!(
        rule("sgd", "momentum=0.5 nesterov=true"),
        Rule::Sgd { momentum: 0.5, nesterov: true }
    );
    assert_eq!(rule("sgd", "momentum=0 dampening=0"), Rule::Sgd { momentum: 0.0, nesterov: false });
    assert_eq!(rule("rmsprop", "alpha=0.5 eps=0.25"), Rule::RmsProp { alpha: 0.5, epsilon });
    assert_eq!(rule("adagrad", "eps=0.25"), Rule::Adagrad { epsilon });
    for (list, betas) in [("[0.5,0.6,0.7]", [0.5, 0.6, 0.7]), ("[0.5,0.6]", [0.5, 0.6, 0.9999])] {
        assert_eq!(
            rule("ademamix", &format!("betas={list} alpha=8 eps=0.25 t_alpha=10 t_beta3=20")),
            Rule::AdEMAMix { betas, alpha: 8.0, epsilon, alpha_warmup: 10, beta3_warmup: 20 }
        );
    }
}

#[test]
fn upstreams_names_mean_the_same_in_both_keys() {
    for name in ["Adam", "LION", "sgd"] {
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
        assert_error(with_type(name), &[name, "not supported", "adam, lion or sgd"]);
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
        (adam, "sgd", Rule::Sgd { momentum: 0.0, nesterov: false }, "{betas, eps}"),
        (adam, "lion", Rule::Lion { betas: [0.5, 0.6] }, "eps"),
        (adam, "adagrad", Rule::Adagrad { epsilon: 0.25 }, "betas"),
        (sgd, "lion", Rule::Lion { betas: [0.9, 0.99] }, "momentum"),
        (
            "optimizer.params.adam_w_mode=true",
            "adam-l2",
            Rule::Adam { betas: [0.9, 0.999], epsilon: 1e-8 },
            "adam_w_mode",
        ),
    ] {
        let set = format!("{config} quantization.optimizer={name}");
        let run = run_with(&set);
        assert_eq!((run.optimizer.rule, run.schedule.lr), (rule, 0.01), "{set}");
        assert_eq!(idle_keys(&set), format!("optimizer.type, optimizer.params.{idle}"));
    }
}
