# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 4
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: recipe
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: geomrecipes.parity.SparseParity
  init_args:
    bits: 20
    degrees:
    - 2
    hidden:
    - 8
    optimization:
      lr: 0.003
      warmup: 10
      decay: none
      weight_decay: 0.01
      betas:
      - 0.9
      - 0.95
    batch_size: 128
    held_out: 16
    every: 2
    seed: 0
data: null
ckpt_path: null
