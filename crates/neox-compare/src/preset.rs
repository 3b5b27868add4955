//! A precision and a state format by one name, such as `fp16-8bit`, or with INT8
//! products, `fp16-8bit-int8`.

use std::str::FromStr;

use neox_config::StateFormat;
use serde_json::Value;

/// Each name, which `data_types.grad_accum_dtype` takes too, and its value of `precision`.
const PRECISIONS: [(&str, &str); 3] = [("fp32", "fp32"), ("fp16", "fp16"), ("bf16", "bfloat16")];
const UNQUANTISED: &str = StateFormat::Float32.key();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Preset {
    name: &'static str,
    precision: &'static str,
    state: &'static str,
    is_int8: bool,
}

impl FromStr for Preset {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_lowercase();
        let floats = lower.strip_suffix("-int8").unwrap_or(&lower);
        let (precision, state) = floats.split_once('-').unwrap_or((floats, UNQUANTISED));
        let precision = PRECISIONS.into_iter().find(|&(name, _)| name == precision);
        let states: Vec<_> = StateFormat::ALL.iter().map(|&(key, _)| key).collect();
        let state = states.iter().copied().find(|&known| known == state);
        let ((name, precision), state) = precision.zip(state).ok_or_else(|| {
            format!(
                "`{text}` is neither KEY=VALUE nor a precision: fp32, fp16 or bf16, \
                 with one of -{} after it for the optimizer's state, \
                 and then -int8 for INT8 products",
                states.join(", -")
            )
        })?;
        Ok(Self { name, precision, state, is_int8: floats != lower })
    }
}

/// The keys under `quantization` that no preset has, each with its costly value and its plain one.
const SAVINGS: [(&str, &str, &str); 4] = [
    ("weights", "int8", "null"),
    ("second_moment", "factored", "null"),
    ("update", "in_backward", "null"),
    ("lora.base", "nf4", "float"),
];

fn asks_for(config: &Value, key: &str, value: &str) -> bool {
    let given = key.split('.').fold(&config["quantization"], |block, name| &block[name]);
    given.as_str().is_some_and(|given| given.eq_ignore_ascii_case(value))
}

pub(crate) fn asks_for_int8(config: &Value) -> bool {
    asks_for(config, "matmul", "int8")
}

/// Whether every preset takes something from `config` that saves it memory.
pub(crate) fn goes_beyond_presets(config: &Value) -> bool {
    let mut groups = config["quantization"]["groups"].as_array().into_iter().flatten();
    SAVINGS.iter().any(|(key, costly, _)| asks_for(config, key, costly))
        || groups.any(|group| group["weights"] == "int8")
}

impl Preset {
    /// The `--set` flags that turn `config`, whatever its own precision, into this one.
    ///
    /// `use_bnb_optimizer` stays as it is, since with learned positions it changes the model too.
    pub fn assignments(self, config: &Value) -> Vec<String> {
        let mut set = vec![
            "fp16.enabled=null".to_owned(),
            "bf16.enabled=null".to_owned(),
            format!("precision={}", self.precision),
            format!("quantization.state={}", self.state),
        ];
        if !config["fp16"]["type"].is_null() {
            set.push("fp16.type=null".to_owned());
        }
        let savings = SAVINGS.iter().filter(|(key, costly, _)| asks_for(config, key, costly));
        set.extend(savings.map(|(key, _, plain)| format!("quantization.{key}={plain}")));
        if self.is_int8 {
            set.push("quantization.matmul=int8".to_owned());
        } else if asks_for_int8(config) {
            set.push("quantization.matmul=null".to_owned());
        }
        if self.state == UNQUANTISED && self.name != "fp32" {
            set.push("quantization.weights=master".to_owned());
        } else if self.overrules("weights", &config["quantization"]["weights"]) {
            set.push("quantization.weights=null".to_owned());
        }
        let sums = config["data_types"]["grad_accum_dtype"].as_str();
        if sums.is_some_and(|sums| sums != "fp32" && sums != self.name) {
            set.push(format!("data_types.grad_accum_dtype={}", self.name));
        }
        if let Some(groups) = config["quantization"]["groups"].as_array() {
            let kept: Value = groups.iter().filter_map(|group| self.group(group)).collect();
            set.push(format!("quantization.groups={kept}"));
        }
        set
    }

    /// Whether a format that the config asks for has no place in this preset.
    fn overrules(self, setting: &str, format: &Value) -> bool {
        match setting {
            "state" => self.state == UNQUANTISED,
            "weights" if format == "int8" => true,
            "weights" => self.state == UNQUANTISED || self.name == "fp16" && format == "stochastic",
            _ => false,
        }
    }

    /// A parameter group less the formats that are overruled, unless that leaves it nothing to set.
    fn group(self, group: &Value) -> Option<Value> {
        let mut kept = group.clone();
        if let Some(settings) = kept.as_object_mut() {
            settings.retain(|setting, format| !self.overrules(setting, format));
        }
        let only_matches = kept.as_object().is_some_and(|it| it.keys().all(|key| key == "match"));
        (kept == *group || !only_matches).then_some(kept)
    }
}

#[cfg(test)]
mod tests {
    use neox_config::{Config, Precision, Run, Sources, StateFormat, WeightFormat};

    /// Every key of it has to give way to some preset.
    const CONFIG: &str = "
{num_layers: 1, hidden_size: 8, num_attention_heads: 1, seq_length: 8, max_position_embeddings: 8,
 optimizer: {type: Adam, params: {lr: 0.1}}, train_micro_batch_size_per_gpu: 1, train_iters: 1,
 data_path: unused, tokenizer_type: CharLevelTokenizer, pos_emb: learned, use_bnb_optimizer: true,
 bf16: {enabled: true}, data_types: {grad_accum_dtype: bf16},
 quantization: {state: 4bit, weights: stochastic, groups: [
   {match: embed_in, state: 8bit}, {match: mlp, weights: stochastic, weight_decay: 0}]}}";

    fn run(preset: &str) -> Run {
        let load = |set| Config::load_text("", CONFIG, &Sources { set, ..Sources::default() });
        let preset: super::Preset = preset.parse().unwrap();
        load(preset.assignments(&load(Vec::new()).unwrap().to_json())).unwrap().run().unwrap()
    }

    #[test]
    fn a_preset_overrules_the_configs_formats_and_leaves_the_model_and_weight_decay_alone() {
        let [fp32, classic, fp16, bf16] = ["fp32", "FP16", "fp16-8bit-bnb", "bf16-8bit"].map(run);
        assert_eq!((fp32.precision, bf16.precision), (Precision::Fp32, Precision::Bf16));
        assert!(matches!(
            [classic.precision, fp16.precision],
            [Precision::Fp16(_), Precision::Fp16(_)]
        ));
        let expected = [
            (&fp32, StateFormat::Float32, WeightFormat::Master, 1),
            (&classic, StateFormat::Float32, WeightFormat::Master, 1),
            (&fp16, StateFormat::Dynamic8, WeightFormat::Corrected, 2),
            (&bf16, StateFormat::LogSpan8, WeightFormat::Stochastic, 2),
        ];
        for (Run { optimizer, model, .. }, state, weights, groups) in expected {
            assert_eq!((optimizer.state, optimizer.weights), (state, weights));
            assert_eq!(optimizer.groups.len(), groups);
            assert_eq!(optimizer.groups[groups - 1].weight_decay, Some(0.0));
            assert!(model.stable_positions && *model == fp32.model);
        }
    }
}
