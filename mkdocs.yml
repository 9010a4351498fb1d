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
      - how-to/bad-run.md
      - how-to/self-supervised-collapse.md
      - how-to/reach-a-target.md
      - how-to/fine-tuning.md
      - how-to/prune-a-sweep.md
      - callbacks/base-measure.md
  - Setting up:
      - guide/lightning.md
      - guide/hugging-face.md
      - guide/plain-loop.md
      - guide/your-model.md
      - guide/schedules.md
      - guide/distributed.md
      - guide/safety.md
  - Reading a run:
      - guide/dashboards.md
      - guide/history.md
      - guide/replay.md
      - guide/analyze.md
  - Callbacks:
      - callbacks/index.md
      - callbacks/rank.md
      - callbacks/accuracy.md
      - callbacks/health.md
      - PhaseDetector and its events: callbacks/phase-detector.md
      - callbacks/landscape.md
      - callbacks/subspace-pga.md
      - callbacks/attention-patterns.md
      - callbacks/stages.md
  - Recipes:
      - recipes/index.md
      - recipes/algorithmic.md
      - recipes/language-models.md
      - recipes/alchemy.md
  - Results:
      - results/forecast.md
      - results/libraries.md
      - results/benchmarks.md
  - reference/api.md
  - reference/file-format.md
  - Changelog: changelog.md
  - Contributing: contributing.md
  - architecture.md
