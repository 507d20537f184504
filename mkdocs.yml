site_name: bayes-gpua
site_description: Bayesian choice models that see context effects
# The built site also opens straight from the disk.
use_directory_urls: false
hooks: [tools/manual.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  anchors: warn

# tools/manual.py puts the notebooks and the reference before the last section.
nav:
  - Home: index.md
  - Quick start: start.md
  - Which model: which-model.md
  - Data:
      - data.md
      - formulas.md
      - Command line: command-line.md
  - Models:
      - GP_UA: model.md
      - context-models.md
      - New choice sets: new-choice-sets.md
      - tastes.md
      - latent-classes.md
      - nested-logit.md
      - rankings.md
      - Lotteries: lotteries.md
      - From other tools: other-tools.md
  - Results:
      - Fitting: fitting.md
      - pymc.md
      - Comparing and checking: comparing.md
      - cross-validation.md
      - answers.md
      - Conjoint studies: conjoint.md
      - scaling-out.md
  - Evidence:
      - Reproduction: reproduction.md
      - Calibration: calibration.md
      - Performance: performance.md
  - Project:
      - Architecture: architecture.md
      - Changelog: changelog.md
