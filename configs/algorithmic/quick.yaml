# Collapse, recovery and acquisition on 24 tasks, in a few minutes on a CPU.
seed_everything: 0
model:
  class_path: geomrecipes.algorithmic.Algorithmic
  init_args:
    optimization: {lr: 1.0e-3, warmup: 100}
    every: 100
    probe_every: [300, 600, 1000, 1500]
trainer:
  max_steps: 2400
  gradient_clip_val: 1.0
