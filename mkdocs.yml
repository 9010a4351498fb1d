site_name: geomcallbacks
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.indexes]

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
  - toc: {permalink: true}

plugins:
  - search
  - mkdocs-jupyter: {include: ["*.ipynb"], include_source: true, cache: false}
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warnings: false}
            filters: ["!^_", "^__init__$"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_root_toc_entry: false
            show_source: false

nav:
  - index.md
  - tutorial.ipynb
  - How to:
      - how-to/self-supervised-collapse.md
      - how-to/reach-a-target.md
      - how-to/fine-tuning.md
      - how-to/post-training.md
      - how-to/prune-a-sweep.md
      - how-to/add-a-measure.md
  - Setting up:
      - guide/lightning.md
      - guide/hugging-face.md
      - guide/plain-loop.md
      - guide/your-model.md
      - guide/schedules.md
      - guide/landscape.md
      - guide/distributed.md
      - guide/precision.md
      - guide/safety.md
  - Reading a run:
      - guide/dashboards.md
      - guide/history.md
      - guide/events.md
      - guide/forecast.md
      - guide/logs.md
  - Callbacks:
      - callbacks/index.md
      - callbacks/rankme.md
      - callbacks/layerwise-collapse.md
      - callbacks/task-accuracy.md
      - callbacks/linear-probe.md
      - callbacks/phase-detector.md
      - callbacks/knn-probe.md
      - callbacks/lidar.md
      - callbacks/hessian-spectrum.md
      - callbacks/llc.md
      - callbacks/gradient-rank.md
      - callbacks/subspace-pga.md
      - callbacks/attention-patterns.md
      - callbacks/event-factorization.md
      - callbacks/freeze-layers.md
      - callbacks/measure.md
      - callbacks/base-measure.md
  - Commands:
      - commands/report.md
      - commands/replay.md
      - commands/backtest.md
      - commands/analyze.md
      - commands/train.md
  - Recipes:
      - recipes/index.md
      - recipes/algorithmic.md
      - recipes/alchemy.md
      - recipes/language-models.md
  - reference/api.md
  - reference/file-format.md
  - Results:
      - results/index.md
      - results/forecast.md
      - results/degeneracy.md
      - results/libraries.md
      - results/benchmarks.md
      - results/billa.md
      - results/li.md
      - results/hoogland.md
      - results/saha.md
      - results/xu.md
      - results/thilak.md
  - Changelog: changelog.md
  - Contributing: contributing.md
  - architecture.md
