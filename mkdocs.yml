site_name: sparsa
theme: readthedocs
nav:
  - Model: index.md
  - Guide: guide.md
  - PyG: pyg.md
  - Sampling: sampling.md
  - Messages: messages.md
  - Graphs: graphs.md
  - Modules: modules.md
  - Pruned models: pruning.md
  - Solving: solving.md
  - Iterative solves: iterative.md
  - Eigenvalues: eigenvalues.md
  - Graph matching: matching.md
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
