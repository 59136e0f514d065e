#!/usr/bin/env bash
# Transfer WEIGHTS on N ranks. Several nodes work as with tools/dist_train.sh.
set -euo pipefail
if [ $# -lt 3 ]; then
    echo "usage: bash tools/benchmarks/dist_transfer.sh CONFIG WEIGHTS N [options]" >&2
    exit 2
fi
exec bash "$(dirname "${BASH_SOURCE[0]}")/../launch.sh" "$3" transfer "$1" "$2" "${@:4}"
