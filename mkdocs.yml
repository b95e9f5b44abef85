site_name: ember
site_dir: build/site
use_directory_urls: false # The pages then open from disk too. Only the search needs a server.
theme:
  name: readthedocs
  highlightjs: false # It comes from the network. Pygments colours the code instead.
  navigation_depth: 2
extra_css: [site.css]
exclude_docs: |
  /*.py
  __pycache__/
hooks: [docs/site_hooks.py]
watch: [README.md, CHANGELOG.md, ember]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # The source is read, so ember need not be built.
            extensions: [docs/signatures.py]
            docstring_section_style: list
            filters: ["!^_", "^__(call|getitem|version)__$"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Start:
      - index.md
      - install.md
      - tutorial.md
      - transformerlens.md
      - glossary.md
  - Recipes:
      - Path patching: recipes/path-patching.md
      - Causal tracing: recipes/causal-tracing.md
      - A chat direction and a probe: recipes/chat-direction.md
      - Sentence resampling: recipes/sentence-resampling.md
      - SAE features: recipes/sae-features.md
      - A circuit: recipes/circuit.md
      - An attribution graph: recipes/attribution-graph.md
      - A learned subspace: recipes/learned-edits.md
      - Quantization: recipes/quantization.md
  - Running a model:
      - library.md
      - prompts.md
      - generation.md
      - hooks.md
      - cli.md
      - Constrained output: constraints.md
  - Research:
      - research.md
      - lenses.md
      - intervals.md
      - gradients.md
      - tape.md
      - fitting.md
      - path-patching.md
      - circuits.md
      - graphs.md
      - heads.md
      - features.md
      - extraction.md
      - probes.md
      - results.md
      - figures.md
      - audit.md
  - Models:
      - models.md
      - ollama.md
      - adapters.md
      - experts.md
      - recurrent.md
      - streams.md
      - inkling.md
      - media.md
      - gpu.md
  - API reference:
      - reference/ember.md
      - reference/experiments.md
      - reference/research.md
  - Details:
      - formats.md
      - arithmetic.md
      - validation.md
      - performance.md
      - limits.md
      - architecture.md
      - changelog.md
