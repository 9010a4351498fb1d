# The paper's settings for its 151M-parameter model.
seed_everything: 0
model:
  class_path: geomrecipes.algorithmic.Algorithmic
  init_args:
    size: {layers: 12, width: 1024, heads: 16}
    optimization: {lr: 1.0e-4, warmup: 1000}
trainer:
  precision: bf16-mixed
  max_steps: 200000
  gradient_clip_val: 1.0
