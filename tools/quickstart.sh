#!/usr/bin/env bash
# Install, pretrain a small encoder on IMAGE_FOLDER or on sample digits, and score it.
set -euo pipefail
if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    echo "Usage: bash tools/quickstart.sh [IMAGE_FOLDER] [--steps 900]"
    exit
fi
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bash "$root/tools/install.sh" quickstart
exec "$root/.venv/bin/python" "$root/tools/quickstart.py" "$@"
