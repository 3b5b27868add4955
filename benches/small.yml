# The model of the accuracy benchmarks, with Pythia's recipe.
num_layers: 2
hidden_size: 128
num_attention_heads: 4
seq_length: 128
max_position_embeddings: 128
pos_emb: rotary
rotary_pct: 0.25
gpt_j_residual: true
no_weight_tying: true
init_method: small_init
output_layer_init_method: wang_init

optimizer:
  type: Adam
  params:
    lr: 1.0e-3
    betas: [0.9, 0.95]
weight_decay: 0.1
gradient_clipping: 1.0

train_micro_batch_size_per_gpu: 4
train_iters: 1000
lr_decay_style: cosine
warmup: 0.01
min_lr: 1.0e-4
