#!/usr/bin/env bash
# Pretrain on N ranks of this node. For several nodes, run it on each with NNODES,
# NODE_RANK, MASTER_ADDR and PORT set.
set -euo pipefail
if [ $# -lt 2 ]; then
    echo "usage: bash tools/dist_train.sh CONFIG N [train options]" >&2
    exit 2
fi
exec bash "$(dirname "${BASH_SOURCE[0]}")/launch.sh" "$2" train "$1" "${@:3}"
