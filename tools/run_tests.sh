#!/usr/bin/env bash
# Install, lint and test. Arguments go to pytest: `-m gpu` and `-m slow` select tests
# that are skipped by default.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
bash tools/install.sh tests,quickstart,benchmark
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
.venv/bin/lint-imports --no-logo
OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses 2 --dist worksteal "$@"
