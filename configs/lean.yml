# The `lean` recipe trains all weights in two bytes a parameter: one for the weight and one for its
# momentum. docs/lean.md says what that costs.
#
#   neox8 train --recipe lean --from EleutherAI/pythia-410m --data my.jsonl --out runs/mine
#   neox8 train my_model.yml --recipe lean --data my.jsonl --out runs/new
#
# Config files and --set win over the keys below, and so do your changes to a copy of this file. From
# random weights, `--recipe lean` brings only `quantization`, `fp16.enabled` and `checkpoint_activations`.
# Without the next line, a copy is an ordinary config.
recipe: lean

quantization:
  update: in_backward
  weights: int8
  state: 8bit
  second_moment: factored

optimizer:
  type: Adam
  params:
    betas: [0.9, 0.95]
    eps: 1.0e-8
weight_decay: 0.01
gradient_clipping: 1.0

base_lr: 1.0e-4 # the peak rate, which is lowered in proportion for a model wider than 1024
base_lr_for_text: 2.0e-5 # the same for plain text, where a high rate undoes what the model knows
lr_decay_style: cosine
warmup: 0.1

fp16:
  enabled: auto # BF16 for a model that is stored so, and from random weights on a CPU that is faster in it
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
