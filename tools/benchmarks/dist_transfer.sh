#!/usr/bin/env bash
# Run `selfsup transfer` on N ranks. For several nodes, see tools/dist_train.sh.
set -euo pipefail
if [ $# -lt 3 ]; then
    echo "usage: bash tools/benchmarks/dist_transfer.sh CONFIG WEIGHTS N [options]" >&2
    exit 2
fi
exec bash "$(dirname "${BASH_SOURCE[0]}")/../launch.sh" "$3" transfer "$1" "$2" "${@:4}"
