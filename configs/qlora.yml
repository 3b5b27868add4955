# The `qlora` recipe fine-tunes a trained model in the least memory: its blocks' matrices are frozen in
# NF4, its token table and head in INT8, and only low-rank adapters are trained. Four bits cost a small
# model much of its quality, so prefer `lora` where that fits.
#
#   neox8 train --recipe qlora --from EleutherAI/pythia-410m --data my.jsonl --out runs/mine
#
# The shape and the tokenizer come from the model. Config files and --set win over the keys below, and
# so do your changes to a copy of this file. Without the next line, a copy is an ordinary config.
recipe: qlora

quantization:
  lora:
    base: nf4
    rank: 8
    alpha: 16

optimizer:
  type: Adam
  params:
    betas: [0.9, 0.95]
    eps: 1.0e-8
weight_decay: 0.01
gradient_clipping: 1.0

base_lr: 1.0e-3 # the peak rate, which is lowered in proportion for a model wider than 1024
base_lr_for_text: 3.0e-4 # the same for plain text, where a high rate undoes what the model knows
lr_decay_style: cosine
warmup: 0.1

fp16:
  enabled: auto # BF16 for a model that is stored so, whose activations may overflow FP16
  initial_scale_power: 10 # a short run has few steps to spare for finding the scale

train_epochs: auto # three, or up to twenty if few examples would make under 200 steps
train_batch_size: 4
pack_impl: auto # a sample is one example, or 256 tokens of plain text
train_micro_batch_size_per_gpu: auto # the fastest that fits in memory
checkpoint_activations: auto # only if nothing fits without it

# A tenth of the documents is held out, from all over the data. --valid-data takes its place.
split: "90,10,0"
split_shuffle: true
split_limit: 500
eval_iters: all
evals_per_run: 6
early_stopping_patience: 3 # validations in a row that do not beat the best
logs_per_run: 20

# A checkpoint is saved at each best validation, every ten minutes, on Ctrl-C and at the end.
keep_last_n_checkpoints: 2
