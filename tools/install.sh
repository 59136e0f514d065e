#!/usr/bin/env bash
# Create .venv if needed, and install this checkout into it with the given extras.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
preferred=$(command -v "python$(cat .python-version)" || echo python3)
[ -x .venv/bin/python ] || "${PYTHON:-$preferred}" -m venv .venv
echo "Installing selfsup into .venv; the first time takes some minutes and about 7 GB."
# Use compat mode: by default, a clone named selfsup would shadow the package for
# scripts in the clone's parent folder.
.venv/bin/python -m pip install --quiet --editable ".${1:+[$1]}" \
    --config-settings editable_mode=compat
