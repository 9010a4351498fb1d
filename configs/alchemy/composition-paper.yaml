# Chain one-hop transitions, with the paper's tokens and 2M-parameter model. Needs a GPU.
seed_everything: 0
model:
  class_path: geomrecipes.alchemy.Alchemy
  init_args:
    task: composition
    hops: 2
    encoding: paper
    size: {layers: 4, width: 256, heads: 4, mlp_ratio: 2}
    optimization: {lr: 1.0e-4, warmup: 0, decay: none, weight_decay: 0.01, betas: [0.9, 0.999]}
    batch_size: 32
    queries: 1
    held_out: 1232
    every: 2073 # an epoch: as many episodes as the training chemistries have queries
    probe_every: 20730
trainer:
  precision: bf16-mixed
  max_steps: 2073000
  gradient_clip_val: 1.0
