# The paper's settings for its 1.8M-parameter model.
seed_everything: 0
model:
  class_path: geomrecipes.algorithmic.Algorithmic
  init_args:
    size: {layers: 4, width: 192, heads: 6}
    optimization: {lr: 3.0e-4, warmup: 1000}
trainer:
  precision: bf16-mixed
  max_steps: 100000
  gradient_clip_val: 1.0
