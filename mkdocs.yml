site_name: sb3_marl
site_description: Multi-agent reinforcement learning with Stable-Baselines3's API
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options: {warnings: false}
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Start:
      - index.md
      - from-sb3.md
      - zoo.md
      - results.md
  - Algorithms:
      - algorithms.md
      - maddpg.md
      - masac.md
      - mappo.md
      - q-learning.md
      - entities.md
      - imitation.md
      - gasil.md
      - credit.md
      - prioritized-replay.md
  - Environments:
      - environments.md
      - env-wrappers.md
      - batched-tasks.md
      - opponents.md
  - Running:
      - callbacks.md
      - command-line.md
      - settings-files.md
      - experiments.md
      - saving.md
      - deployment.md
      - devices.md
      - performance.md
  - Reference:
      - api.md
      - reference.md
