#!/usr/bin/env bash
# Run `selfsup test` on N ranks. For several nodes, see tools/dist_train.sh.
set -euo pipefail
if [ $# -lt 3 ]; then
    echo "usage: bash tools/dist_test.sh CONFIG WEIGHTS N [test options]" >&2
    exit 2
fi
exec bash "$(dirname "${BASH_SOURCE[0]}")/launch.sh" "$3" test "$1" "$2" "${@:4}"
