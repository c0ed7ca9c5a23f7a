site_name: torchrl_actprm
theme: readthedocs
hooks: [docs/hooks.py]
watch: [torchrl_actprm, README.md]
exclude_docs: |
  hooks.py
  __pycache__/
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Home: README.md
  - Learning from logs: [guide.md, logs.md, recipes.md, actprm.md, compare.md]
  - Acting: [rl.md, programs.md, worlds.md, serving.md]
  - Running: [commands.md, long-runs.md, scaling.md, gpus.md, language-model.md]
  - In Python: [torchrl.md, api.md]
  - About: [results.md, glossary.md, CHANGELOG.md, CONTRIBUTING.md]
  # docs/hooks.py adds the API reference here.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            merge_init_into_class: true
            show_source: false
            show_root_toc_entry: false
            docstring_options:
              warn_missing_types: false
