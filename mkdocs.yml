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
            extensions: [tools/reference_extension.py]
            heading_level: 3
            inherited_members: true
            members: [__init__]  # With false, all inherited members would be shown.
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Start:
      - index.md
      - tutorial.md
      - offline.md
      - connect-four.md
      - from-sb3.md
      - zoo.md
  - Concepts:
      - concepts.md
  - How-to:
      - environments.md
      - env-wrappers.md
      - batched-tasks.md
      - opponents.md
      - contests.md
      - tournaments.md
      - using-a-model.md
      - callbacks.md
      - saving.md
      - troubleshooting.md
      - command-line.md
      - settings-files.md
      - experiments.md
      - limits.md
      - deployment.md
      - devices.md
      - distributed.md
      - many-agents.md
      - compile.md
      - combinations.md
  - Algorithms:
      - algorithms.md
      - defaults.md
      - arguments.md
      - policies.md
      - entities.md
      - memory.md
      - messages.md
      - maddpg.md
      - masac.md
      - mappo.md
      - q-learning.md
      - gasil.md
      - imitation.md
  - Extending:
      - custom-networks.md
      - extending.md
      - developer-guide.md
  - Results:
      - results.md
      - performance.md
  - Reference:
      - api.md
      - reference.md
      - file-format.md
