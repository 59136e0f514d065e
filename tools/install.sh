#!/usr/bin/env bash
# Make .venv if there is none, and install this checkout into it with the given extras.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
echo "Installing selfsup into .venv; the first time takes some minutes and about 7 GB."
# In the default mode, a clone named selfsup would hide the package from scripts beside it.
.venv/bin/python -m pip install --quiet --editable ".${1:+[$1]}" \
    --config-settings editable_mode=compat
