//! The KV cache and the decoder, with several sequences in a pass.

use std::convert::Infallible;
use std::ops::Range;

use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_lowbit::Int8Config;
use burn_lowbit::nn::{AttentionConfig, Sequences};
use lowbit_kernels::*;
use neox_config::{Frozen, Model, Positions};
use neox_model::{GptNeox, GptNeoxConfig};
use serde_json::json;

use crate::model::tiny_model;
use crate::support::*;

on_every_backend!(
    the_cache_gives_each_sequence_its_own_attention,
    logits_do_not_depend_on_the_batch
);

/// The positions of three sequences in each of four passes. The second starts with a piece that is
/// long enough for the tiled kernels, between two that are not.
const PASSES: [[Range<usize>; 3]; 4] =
    [[0..3, 0..0, 0..0], [3..4, 0..35, 0..15], [4..19, 35..36, 15..16], [19..20, 36..37, 16..17]];

fn the_cache_gives_each_sequence_its_own_attention(target: &Target) {
    let (device, host) = (&target.device, Device::flex());
    let bounded = Reach { window: Some(18), alibi: true, ..Reach::default() };
    let cases = [
        (Heads::new(6, 2, 72), Scoring { scale: 0.3, cap: Some(2.0) }, bounded),
        (Heads::new(2, 2, 5), Scoring::standard(5), Reach::default()),
    ];
    // Out of order, and such that the cache grows while it holds something.
    let pages: [&[u32]; 3] = [&[0, 9], &[3, 1, 2], &[4, 20]];
    for (index, &dtype) in target.dtypes.iter().enumerate() {
        // The other backends compile their kernels anew for each case and type.
        let cases = if *device == host { &cases[..] } else { &cases[index % 2..][..1] };
        for &(heads, scoring, reach) in cases {
            let qkv = random([3, 37, heads.width()], 1, DType::F32, &host);
            let (none, tiles) = (Dropout::NONE, AttentionTiles::default());
            let whole = causal_attention(qkv.clone(), heads, scoring, reach, None, none, tiles);
            let mut cache = KeyValueCache::new(heads, scoring, reach);
            for pass in PASSES {
                let present = || (0..3).zip(pass.clone()).filter(|(_, it)| !it.is_empty());
                let rows = |all: &Tensor<3>| -> Vec<f32> {
                    present()
                        .flat_map(|(i, it)| values(&all.clone().slice([i..i + 1, it])))
                        .collect()
                };
                let pieces: Vec<_> =
                    present().map(|(i, positions)| Piece { positions, pages: pages[i] }).collect();
                let pieces = Pieces::new(&pieces, device);
                let shape = [pieces.positions().len(), heads.width()];
                let found = cache.attend(tensor(&rows(&qkv), shape, dtype, device), &pieces);
                let what = format!("{heads:?} at {pass:?} in {dtype:?}");
                assert_close(&values(&found), &rows(&whole), tolerance(dtype), &what);
            }
        }
    }
}

#[test]
fn a_layer_decodes_one_sequence_without_being_given_pages() {
    let device = Device::flex();
    let layer = AttentionConfig::new(16, 4).with_n_kv_heads(Some(2)).init(&device);
    let (x, table) =
        (random([20, 16], 1, DType::F32, &device) * 9.0, RotaryTable::new(20, 4, 1e4, &device));
    let (at, mut cache) =
        (|positions| Sequences::new(positions, Some(&table)), layer.empty_cache());
    let pieces = [0..15, 15..16, 16..20].map(|piece| {
        values(&layer.dense.forward(layer.mix_cached(
            x.clone().slice(piece.clone()),
            &at(piece),
            &mut cache,
        )))
    });
    assert_close(&pieces.concat(), &values(&layer.forward(x, &at(0..20), None)), 2e-6, "outputs");
}

const VOCAB: usize = 64;

/// No weight is zero, not even an adapter's.
fn load(config: &GptNeoxConfig, dtype: DType, device: &Device) -> GptNeox {
    let mut seed = 0;
    let Ok(model) = config.load::<Infallible>(device, |parameter| {
        seed += 1;
        let bound = if parameter.shape.len() == 1 { 1.0 } else { 0.13 };
        let values = noise(parameter.elements(), seed).into_iter().map(|it| it * bound);
        Ok(TensorData::new(values.collect(), parameter.shape.clone()).convert_dtype(dtype))
    });
    model
}

/// The logits that the sequences in `batch` get after each of their [`PASSES`], by sequence.
fn logits_in(model: &GptNeox, batch: &[usize]) -> Vec<Vec<f32>> {
    let tokens = |sequence: usize, positions: Range<usize>| -> Vec<u32> {
        positions.map(|position| ((7 * position + 23 * sequence) % VOCAB) as u32).collect()
    };
    let mut decoder = model.decoder();
    let texts = [(); 3].map(|()| decoder.begin(37));
    let mut logits = vec![Vec::new(); 3];
    for pass in PASSES {
        let present: Vec<_> = batch.iter().copied().filter(|&it| !pass[it].is_empty()).collect();
        let unread: Vec<_> = present.iter().map(|&it| tokens(it, pass[it].clone())).collect();
        let pieces: Vec<_> =
            present.iter().zip(&unread).map(|(&i, it)| (texts[i], &it[..])).collect();
        if !pieces.is_empty() {
            for (&sequence, row) in present.iter().zip(values(&decoder.feed(&pieces)).chunks(VOCAB))
            {
                logits[sequence].extend(row);
            }
        }
    }
    logits
}

#[track_caller]
fn assert_invariant(model: &GptNeox, what: &str) {
    let bits = |logits: &[f32]| logits.iter().map(|it| it.to_bits()).collect::<Vec<_>>();
    let together = logits_in(model, &[2, 0, 1]);
    assert!(together.concat().iter().all(|logit| logit.is_finite()), "{what}");
    for (sequence, together) in together.iter().enumerate() {
        let alone = &logits_in(model, &[sequence])[sequence];
        assert!(bits(alone) == bits(together), "{what}, sequence {sequence}");
    }
}

fn logits_do_not_depend_on_the_batch(target: &Target) {
    let shape = Model { layers: 1, max_positions: 37, ..tiny_model() };
    let dtypes = if is_gpu(&target.device) { target.dtypes } else { &target.dtypes[..1] };
    for &dtype in dtypes {
        let model = load(&GptNeoxConfig::new(&shape, VOCAB), dtype, &target.device);
        assert_invariant(&model, &format!("{dtype:?}"));
    }
}

#[test]
fn on_the_host_that_holds_in_every_precision_and_with_adapters() {
    // Outside decoding, the MLP's long sum would be cut into segments by the number of rows.
    let rotary = Model { hidden: 24, intermediate: 8200, max_positions: 37, ..tiny_model() };
    let learned = Model { positions: Positions::Learned, intermediate: 40, ..rotary.clone() };
    let like_gemma = Model {
        heads: 4,
        head_size: Some(10),
        window: Some(9),
        global_layers: vec![1],
        head_norms: true,
        post_norms: true,
        gated: true,
        scaled_embeddings: true,
        score_cap: Some(1.0),
        logit_cap: Some(1.0),
        intermediate: 43,
        ..rotary.clone()
    };
    let adapted: Frozen = serde_json::from_value(json!({
        "skip": [], "outlier_threshold": 1.5, "lora": { "rank": 3, "alpha": 5.0, "targets": ["dense"] },
    }))
    .unwrap();
    let plain = GptNeoxConfig::new(&learned, VOCAB);
    let configs = [
        ("floats", GptNeoxConfig::new(&rotary, VOCAB)),
        ("caps and windows", GptNeoxConfig::new(&like_gemma, VOCAB)),
        ("adapters over INT8", GptNeoxConfig { frozen: Some(&adapted), ..plain.clone() }),
        ("INT8 products", GptNeoxConfig { int8: Some(Int8Config::new().init()), ..plain }),
    ];
    for (name, config) in configs {
        for &dtype in ALL_TYPES {
            assert_invariant(&load(&config, dtype, &Device::flex()), &format!("{name}, {dtype:?}"));
        }
    }
}

#[test]
fn outliers_of_many_rows_are_summed_as_outside_decoding() {
    let device = Device::flex();
    let weight = Int8Matrix::quantize(random([300, 70], 1, DType::F32, &device));
    let layer = || {
        values(&frozen_linear(random([9, 70], 2, DType::F32, &device), &weight, None, Some(0.9)))
    };
    assert_close(&batch_invariant(layer), &layer(), 1e-6, "outputs");
}
