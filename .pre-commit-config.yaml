# The quick checks of .ci/run, with the versions that requirements-dev.txt pins.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: scripts/run ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: scripts/run ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: scripts/run mypy
        language: system
        files: ^sb3_reinforce/
        pass_filenames: false
