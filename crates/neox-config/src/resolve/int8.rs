//! INT8 products, and LoRA over frozen weights.

use super::groups::patterns;
use crate::reader::{Bounds, Reader};
use crate::{Error, Frozen, Int8Matmul, Layers, Lora, Model, Optimizer, Storage, WeightFormat};

const MATMUL: &str = "quantization.matmul";
const RANK: &str = "quantization.lora.rank";
const BASE: &str = "quantization.lora.base";
const SKIP: &str = "quantization.int8.skip";
const FORMATS: &[(&str, bool)] = &[("int8", true), ("float", false)];
const BASES: &[(&str, Storage)] =
    &[("int8", Storage::Int8), ("nf4", Storage::Nf4), ("float", Storage::Float)];

/// At most one of the two.
pub(super) fn read(
    keys: &mut Reader,
    model: &Model,
    optimizer: &Optimizer,
) -> Result<(Option<Int8Matmul>, Option<Frozen>), Error> {
    let rank = keys.whole(RANK, 1..=Lora::MOST_RANK as u64)?.map(|rank| rank as usize);
    let stores_int8 = optimizer.weights == WeightFormat::Int8;
    let is_int8 = keys.choice(MATMUL, FORMATS)?.unwrap_or(stores_int8);
    if (is_int8 || optimizer.has_int8_weights()) && rank.is_some() {
        let key = match (stores_int8, is_int8) {
            (true, _) => "quantization.weights",
            (_, true) => MATMUL,
            _ => "quantization.groups",
        };
        let problem = format!(
            "it is for training all weights, and {} freezes them; unset one",
            keys.config.origin(RANK)
        );
        return Err(keys.error(key, problem));
    }
    let base = keys.choice(BASE, BASES)?;
    let skips = is_int8 || rank.is_some() && base != Some(Storage::Float);
    let skip = keys.effective_if(skips, |keys| layers(keys, SKIP, model))?.unwrap_or_default();
    let matmul = keys.effective_if(is_int8, |keys| matmul(keys, skip.clone(), stores_int8))?;
    let frozen = keys.effective_if(rank.is_some(), |keys| frozen(keys, model, skip, base, rank))?;
    if is_int8 && !(matmul.output || matmul.input_gradient || matmul.weight_gradient) {
        return Err(keys.error(MATMUL, "`quantization.int8` makes all three products floats"));
    }
    Ok((is_int8.then_some(matmul), rank.map(|_| frozen)))
}

fn matmul(keys: &mut Reader, skip: Layers, stores_int8: bool) -> Result<Int8Matmul, Error> {
    let mut choice = |product: &str| keys.choice(&format!("quantization.int8.{product}"), FORMATS);
    let products = [choice("output")?, choice("input_gradient")?, choice("weight_gradient")?];
    let [output, input_gradient, weight_gradient] = products.map(|it| it.unwrap_or(true));
    let head =
        keys.effective_if(!stores_int8, |keys| keys.choice("quantization.int8.head", FORMATS))?;
    // A trained model's outliers would coarsen its logits.
    let is_fresh = keys.config.inherited.is_none();
    let head =
        !stores_int8 && head.unwrap_or(is_fresh && output && input_gradient && weight_gradient);
    Ok(Int8Matmul { output, input_gradient, weight_gradient, head, skip })
}

fn frozen(
    keys: &mut Reader,
    model: &Model,
    skip: Layers,
    base: Option<Storage>,
    rank: Option<usize>,
) -> Result<Frozen, Error> {
    let threshold = keys.effective_if(base.unwrap_or_default().is_int8(), |keys| {
        keys.number("quantization.int8.outlier_threshold", Bounds::NonNegative)
    })?;
    let alpha = keys.number("quantization.lora.alpha", Bounds::Positive)?;
    let targets = layers(keys, "quantization.lora.targets", model)?;
    // Were this only idle, a forgotten rank would train every weight at an adapter's learning rate.
    if rank.is_none() && (alpha.is_some() || targets.is_some() || base.is_some()) {
        return Err(keys.missing(RANK));
    }
    if targets.as_ref().is_some_and(|targets| targets.0.is_empty()) {
        return Err(keys.error("quantization.lora.targets", "it leaves nothing to train"));
    }
    let lora = rank.map(|rank| Lora {
        rank,
        alpha: alpha.unwrap_or(2.0 * rank as f64),
        targets: targets.unwrap_or_else(|| Layers::all(model)),
    });
    // As in bitsandbytes, 0 means no outliers.
    let outlier_threshold =
        threshold.or(Frozen::default().outlier_threshold).filter(|&it| it > 0.0);
    Ok(Frozen { base: base.unwrap_or_default(), skip, outlier_threshold, lora })
}

fn layers(keys: &mut Reader, key: &str, model: &Model) -> Result<Option<Layers>, Error> {
    keys.convert(key, |value| {
        let is_empty = value.as_array().is_some_and(Vec::is_empty);
        let layers = Layers(if is_empty { Vec::new() } else { patterns(value)? });
        layers.check(model).map(|()| layers)
    })
}
