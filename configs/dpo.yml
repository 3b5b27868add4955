# The `dpo` recipe teaches a trained model to prefer chosen answers to rejected ones, by direct
# preference optimisation. It trains all weights, in 16 bits with 8-bit Adam.
#
#   neox8 train --from HuggingFaceTB/SmolLM2-135M-Instruct --data preferences.jsonl --out runs/mine
#
# The shape and the tokenizer come from the model. Config files and --set win over the keys below, and
# so do your changes to a copy of this file. Without the next line, a copy is an ordinary config.
recipe: dpo

train_impl: dpo
dpo_beta: 0.1 # a higher one keeps the model closer to where it began

use_bnb_optimizer: true
optimizer:
  type: Adam
  params:
    betas: [0.9, 0.95]
    eps: 1.0e-8
weight_decay: 0.01
gradient_clipping: 1.0

base_lr: 5.0e-6 # the peak rate, which is lowered in proportion for a model wider than 1024
lr_decay_style: cosine
warmup: 0.1

fp16:
  enabled: auto # BF16 for a model that is stored so, whose activations may overflow FP16
  initial_scale_power: 13 # gradients shrink as the margins grow, so this starts above a fine-tune's

train_epochs: 3
train_batch_size: 8 # pairs
train_micro_batch_size_per_gpu: auto # the fastest that fits in memory
checkpoint_activations: auto # only if nothing fits without it

# A tenth of the pairs is held out, from all over the data. --valid-data takes its place.
split: "90,10,0"
split_shuffle: true
split_limit: 500
eval_iters: all
evals_per_run: 6
early_stopping_patience: 3 # validations in a row that do not beat the best
logs_per_run: 20

# A checkpoint is saved at each best validation, every ten minutes, on Ctrl-C and at the end.
keep_last_n_checkpoints: 2
