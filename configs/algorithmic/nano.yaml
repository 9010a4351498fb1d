# The paper's settings for its 405K-parameter model.
seed_everything: 0
model:
  class_path: geomrecipes.algorithmic.Algorithmic
  init_args:
    size: {layers: 2, width: 128, heads: 4}
    optimization: {lr: 3.0e-4, warmup: 1000}
trainer:
  precision: bf16-mixed
  max_steps: 100000
  gradient_clip_val: 1.0
