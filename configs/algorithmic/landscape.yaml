# RankMe, gradient ranks, Hessian eigenvalues and the LLC: which turn before acquisition?
seed_everything: 0
model:
  class_path: geomrecipes.algorithmic.landscape.Landscape
  init_args:
    size: {layers: 2, width: 64, heads: 4}
    style: terse
    pool: prompt
    tasks: [SORT2, CMP2, ADD1, MOD1, MUL2]
    random_answers: [MUL2]
    optimization: {lr: 2.0e-3, warmup: 100}
    every: {class_path: geomcallbacks.LogSpaced, init_args: {start: 10, per_decade: 8, max_gap: 100}}
    landscape_every: [20, 50, 100, 200, 350, 600, 1000]
trainer:
  max_steps: 1500
  gradient_clip_val: 1.0
