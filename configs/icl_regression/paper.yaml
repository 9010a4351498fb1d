# The paper's model, schedule and LLC settings, for a GPU.
seed_everything: 0
model:
  class_path: geomrecipes.icl_regression.InContextRegression
  init_args:
    every: {class_path: geomcallbacks.LogSpaced, init_args: {start: 10, per_decade: 20, max_gap: 2500}}
    llc:
      examples: 262144
      batch_size: 256
      nbeta: 66.7
      localization: 6.67
      step_size: 3.0e-4
      chains: 10
      draws: 4000
      burn_in: 1000
    llc_every: {class_path: geomcallbacks.LogSpaced, init_args: {start: 100, per_decade: 15, max_gap: 10000}}
trainer:
  precision: bf16-mixed
  max_steps: 500000
