#!/usr/bin/env bash
# Run a selfsup command on N ranks of this node. For several nodes, run it on each with
# NNODES, NODE_RANK, MASTER_ADDR and PORT set.
set -euo pipefail
if [ $# -lt 2 ]; then
    echo "usage: bash tools/launch.sh N VERB [options]" >&2
    exit 2
fi
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# An activated environment comes first, then the one that the quickstart made.
if [ -z "${PYTHON:-}" ]; then
    PYTHON=python3
    if [ -z "${VIRTUAL_ENV:-}" ] && [ -x "$root/.venv/bin/python" ]; then
        PYTHON=$root/.venv/bin/python
    fi
fi

# One node picks a free port, so that several runs can share a machine.
rendezvous=(--standalone --local-addr 127.0.0.1)
if [ "${NNODES:-1}" != 1 ] || [ -n "${PORT:-}" ]; then
    rendezvous=(--nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}"
        --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}")
fi

PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$PYTHON" -m selfsup.launch \
    "${rendezvous[@]}" --nproc-per-node "$1" -- "${@:2}"
