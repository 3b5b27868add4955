# Fine-tunes a trained model in a fraction of the memory: its blocks' matrices are frozen in INT8,
# and only low-rank adapters are trained.
#
#   neox8 train configs/lora.yml --from EleutherAI/pythia-160m --data my.jsonl --out runs/mine
#
# The shape and the tokenizer come from the model, so this file names neither.

quantization:
  lora:
    rank: 8
    alpha: 16
checkpoint_activations: true # beside such small weights, activations would be most of the memory

optimizer:
  type: Adam
  params:
    lr: 3.0e-4 # ten times that of a full fine-tune
    betas: [0.9, 0.95]
    eps: 1.0e-8
weight_decay: 0.01
gradient_clipping: 1.0

fp16:
  enabled: auto # BF16 for a model that is stored so, whose activations may overflow FP16
  initial_scale_power: 10 # a short run has few steps to spare for finding the scale

# 4 samples a step. A sample has 256 tokens, or as many as the longest example needs, and is packed
# with short ones. To go by passes over the data instead:
#   --set train_iters=null --set train_epochs=2
train_micro_batch_size_per_gpu: 4
train_iters: 100
lr_decay_style: cosine
warmup: 0.1

# One document in ten is held out. The checkpoint that does best on those is `--step best`.
split: "90,10,0"
eval_interval: 25
eval_iters: 4

# Checkpoints go to --out or `save`, or else to a new folder under runs/.
checkpoint_factor: 50
keep_last_n_checkpoints: 2
log_interval: 10
