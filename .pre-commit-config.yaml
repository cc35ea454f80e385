# `.venv/bin/pre-commit install` runs these before each commit, with the versions that `make setup` installed.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: import-order
        name: imports point down
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
