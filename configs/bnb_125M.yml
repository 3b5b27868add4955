# A GPT-NeoX model of the 125M class, trained in FP16 with 8-bit Adam.
# It describes the same run as GPT-NeoX's config of this name, without the cluster settings.
#
#   neox8 train configs/bnb_125M.yml --data corpus.jsonl --tokenizer EleutherAI/pythia-14m --out runs/125M

# Model: 85M parameters in the blocks, and 77M in two tables for a vocabulary of 50,304.
num_layers: 12
hidden_size: 768
num_attention_heads: 12
seq_length: 2048
max_position_embeddings: 2048
pos_emb: rotary
no_weight_tying: true

# Adam keeps each moment in one byte a parameter, not four.
use_bnb_optimizer: true
optimizer:
  type: Adam
  params:
    lr: 6.0e-4
    betas: [0.9, 0.999]
    eps: 1.0e-8
weight_decay: 0.0
gradient_clipping: 1.0

# The loss scale starts at 2^16 and halves on overflow, so a few early steps may be skipped.
fp16:
  enabled: true
  loss_scale: 0 # 0 is dynamic
  loss_scale_window: 1000 # clean steps before the scale doubles
  hysteresis: 2 # overflows before it first halves
  min_loss_scale: 1

# 4 x 2048 tokens a step. For a larger batch in the same memory, set gradient_accumulation_steps.
train_micro_batch_size_per_gpu: 4

# Keep only each layer's input, and compute the rest again in the backward pass.
checkpoint_activations: true
checkpoint_num_layers: 1

# The schedule spans train_iters, so it shrinks with --set train_iters=N.
train_iters: 320000
lr_decay_style: cosine
warmup: 0.01 # a fraction of the schedule

# Shares of documents for training, validation and test.
split: "949,50,1"
eval_interval: 1000
eval_iters: 10

# Checkpoints go to --out or `save`, or else to a new folder under runs/.
checkpoint_factor: 10000
keep_last_n_checkpoints: 4
log_interval: 100
