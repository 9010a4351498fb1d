# The paper's model and schedule, for a GPU. Add --model.text FILE for a real corpus.
seed_everything: 0
model:
  class_path: geomrecipes.induction.Induction
  init_args:
    language: {tokens: 20000000, document: 1024}
    every: {class_path: geomcallbacks.LogSpaced, init_args: {per_decade: 20, max_gap: 250}}
    llc: {examples: 6400, batch_size: 100}
    llc_every: {class_path: geomcallbacks.LogSpaced, init_args: {start: 100, per_decade: 20, max_gap: 500}}
trainer:
  precision: bf16-mixed
  max_steps: 50000
