#!/usr/bin/env bash
# Run `selfsup eval` on N ranks. For several nodes, see tools/dist_train.sh.
set -euo pipefail
if [ $# -lt 3 ]; then
    echo "usage: bash tools/benchmarks/dist_eval.sh PROTOCOL WEIGHTS N [eval options]" >&2
    exit 2
fi
exec bash "$(dirname "${BASH_SOURCE[0]}")/../launch.sh" "$3" eval "$1" "$2" "${@:4}"
