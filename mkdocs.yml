site_name: sampled_seq_loss
site_dir: build/site
use_directory_urls: false  # so that the site works when opened from disk

theme:
  name: material
  font: false  # the default fonts come from the network
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.sections
    - navigation.tabs

# `--strict` turns these warnings into errors.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            # Hide private members, and the methods that only Keras calls.
            filters: ["!^_[^_]", "!_config$", "!^(build|compute_mask|update_step)$"]
            heading_level: 2
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Adopt the loss:
          - guides/train-your-own-model.md
          - guides/switch-a-training-loop.md
          - guides/train-with-fit.md
          - guides/recommend-next-items.md
          - guides/replace-legacy-losses.md
          - guides/run-the-examples.md
      - Tune the training:
          - guides/change-logits-and-targets.md
          - guides/use-soft-targets.md
          - guides/tune-for-speed.md
          - guides/update-only-sampled-rows.md
          - guides/compile-with-xla.md
          - guides/train-on-several-devices.md
      - Use the model:
          - guides/evaluate-and-rank.md
          - guides/generate-sequences.md
          - guides/save-and-serve.md
          - guides/handle-errors.md
  - Concepts: concepts.md
  - API reference:
      - reference/index.md
      - reference/losses.md
      - reference/sampling.md
      - reference/models.md
      - reference/optimizers.md
      - reference/search.md
      - reference/diagnostics.md
      - reference/compat.md
  - Measurements:
      - performance.md
      - quality.md
  - Development: development.md
