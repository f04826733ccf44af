site_name: jaxops
site_description: Fast recurrent layers and other neural-network operations for JAX and Flax

# The pages stay where GitHub shows them, and hooks.py collects them under the same paths.
docs_dir: docs/generator
exclude_docs: "*.py*"
hooks: [docs/generator/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, benchmarks, docs, jaxops, notebooks]
use_directory_urls: false  # So that the site also opens from the disk.

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Home: README.md
  - Manual:
      - docs/flax.md
      - docs/recurrent.md
      - docs/sequences.md
      - docs/cells.md
      - docs/porting.md
      - docs/tables.md
      - docs/sparse.md
      - docs/operations.md
      - docs/hardware.md
      - docs/devices.md
      - docs/examples.md
      - docs/performance.md
  - Reference:
      - docs/api.md
      - docs/upstream.md
      - benchmarks/README.md
      - CHANGELOG.md
  - Notebooks:
      - notebooks/tour.ipynb
      - notebooks/inside_an_lstm.ipynb
      - notebooks/slots_and_tables.ipynb
      - notebooks/speed.ipynb
  - Contributing:
      - CONTRIBUTING.md
      - docs/contributing/architecture.md
      - docs/contributing/cpu-kernels.md
      - docs/contributing/gpu-kernels.md
      - docs/contributing/gpu-report.md
      - docs/contributing/packaging.md

theme:
  name: material
  font: false  # The theme's own would be fetched from a server.
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.top, toc.follow]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # As on GitHub.

plugins:
  - search
  # It turns a notebook into Markdown, so MkDocs rewrites and checks the notebook's links too.
  - ipynb
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/generator/docstrings.py]
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_source: false
