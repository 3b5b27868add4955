# What `neox8 demo` trains: 0.9 million parameters on bytes, for about a minute on two cores.
num_layers: 4
hidden_size: 128
num_attention_heads: 4
seq_length: 128
max_position_embeddings: 128
pos_emb: rotary
no_weight_tying: true
tokenizer_type: CharLevelTokenizer

precision: fp16
use_bnb_optimizer: true
optimizer:
  type: Adam
  params: {lr: 3.0e-3, betas: [0.9, 0.99]}

train_micro_batch_size_per_gpu: 8
train_iters: 500
lr_decay_style: cosine
warmup: 0.05
min_lr: 3.0e-4

split: "98,2,0"
eval_iters: 8
log_interval: 50
