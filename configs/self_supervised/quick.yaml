# SimSiam learns to ignore a signal's phase. With --model.stop_gradient=false it collapses.
seed_everything: 0
model:
  class_path: geomrecipes.self_supervised.SelfSupervised
  init_args:
    every: 50
trainer:
  max_steps: 1500
