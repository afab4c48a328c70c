site_name: mmprep
site_description: Decode, tokenize and pack multimodal training data once, offline
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [mmprep, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site then asks no other host for anything.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            members_order: source
            docstring_section_style: list
            docstring_options: {warnings: false}
            filters: ["!^_"]

nav:
  - Get started:
      - Your first dataset: index.md
      - From videos to a served model: walkthrough.md
  - "Guides: data":
      - guides/manifests.md
      - guides/containers.md
      - guides/sources.md
      - guides/mixtures.md
      - guides/recipes.md
      - guides/media.md
      - guides/inspecting.md
  - "Guides: models and tasks":
      - guides/models.md
      - guides/processors.md
      - guides/tasks.md
      - guides/speech.md
      - guides/clips.md
      - guides/text-to-speech.md
      - guides/text-to-video.md
  - "Guides: training and serving":
      - guides/trainers.md
      - guides/training.md
      - guides/augmenting.md
      - guides/sequence-parallel.md
      - guides/grpo.md
      - guides/verl.md
      - guides/evaluating.md
      - guides/serving.md
  - "Guides: running builds":
      - guides/unattended.md
      - guides/maintaining.md
      - guides/privacy.md
      - guides/cluster.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/settings.md
      - reference/rejects.md
      - reference/model-types.md
      - reference/format.md
      - reference/benchmarks.md
  - Changelog: changelog.md
  - Contributing:
      - How to contribute: contributing.md
      - architecture.md
      - one-row.md
