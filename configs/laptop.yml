# A small GPT-NeoX for a laptop's CPU, with the recipe of bnb_125M.yml: FP16 and 8-bit Adam.
#
#   neox8 train configs/laptop.yml --data corpus.jsonl --tokenizer bytes --out runs/laptop

# Model: 3.2M parameters in the blocks. The one token table adds 0.1M with `bytes`, and 12.9M
# with a vocabulary of 50,304, where the output projection then takes most of the arithmetic.
num_layers: 4
hidden_size: 256
num_attention_heads: 4
seq_length: 256
max_position_embeddings: 256
pos_emb: rotary
rotary_pct: 0.25
gpt_j_residual: true # attention and the MLP side by side, as in Pythia

use_bnb_optimizer: true
optimizer:
  type: Adam
  params:
    lr: 1.0e-3
    betas: [0.9, 0.95]
    eps: 1.0e-8
weight_decay: 0.1
gradient_clipping: 1.0

fp16:
  enabled: true
  initial_scale_power: 12 # a short run has few steps to spare for finding the scale

# 8 x 256 tokens a step, 4M in all.
train_micro_batch_size_per_gpu: 8
train_iters: 2000
lr_decay_style: cosine
warmup: 0.02
min_lr: 1.0e-4

# Shares of documents for training, validation and test; generous, for a small corpus.
split: "90,5,5"
eval_interval: 200
eval_iters: 10

# Checkpoints go to --out or `save`, or else to a new folder under runs/.
checkpoint_factor: 500
keep_last_n_checkpoints: 2
log_interval: 20
