site_name: sparsa
theme: readthedocs
nav:
  - Model: index.md
  - Guide: guide.md
  - Jobs:
      - A PyG model: pyg.md
      - Many small graphs: small-graphs.md
      - Sampling: sampling.md
      - Recommending: recommending.md
      - Graph matching: matching.md
      - Solving: solving.md
      - Pruned models: pruning.md
  - Messages: messages.md
  - Graphs: graphs.md
  - Iterative solves: iterative.md
  - Eigenvalues: eigenvalues.md
  - Modules: modules.md
  - Files: files.md
  - GPUs: gpu.md
  - Many devices: distributed.md
  - Coming from: coming-from.md
  - Reference: reference.md
  - Performance: performance.md
  - Architecture: architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true # methods are bound from other modules
            show_source: false
            show_root_heading: true
            show_bases: false
            inherited_members: true
            heading_level: 3
            filters: ["!^_", "!^TYPE_CHECKING"]
            docstring_options: { warn_missing_types: false }
hooks: [docs/hooks.py]
exclude_docs: hooks.py
