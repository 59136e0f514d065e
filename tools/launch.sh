#!/usr/bin/env bash
# Run a selfsup command on N ranks of this node. For several nodes, run it on each with
# NNODES, NODE_RANK, MASTER_ADDR and PORT set. If a rank dies, all ranks restart, up to
# MAX_RESTARTS times (default: 3).
set -euo pipefail
if [ $# -lt 2 ]; then
    echo "usage: bash tools/launch.sh N VERB [options]" >&2
    exit 2
fi
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# conda activates `base` in every shell, so use it only if it has mmpretrain.
in_conda() {
    [ -n "${CONDA_PREFIX:-}" ] || return 1
    [ "${CONDA_DEFAULT_ENV:-}" != base ] || "$CONDA_PREFIX/bin/python" -c \
        'import importlib.util, sys; sys.exit(not importlib.util.find_spec("mmpretrain"))'
}

# Prefer an activated environment, then the .venv that the quickstart created.
if [ -z "${PYTHON:-}" ]; then
    PYTHON=python3
    if [ -z "${VIRTUAL_ENV:-}" ] && in_conda; then
        PYTHON=$CONDA_PREFIX/bin/python
    elif [ -z "${VIRTUAL_ENV:-}" ] && [ -x "$root/.venv/bin/python" ]; then
        PYTHON=$root/.venv/bin/python
    fi
fi

# A single-node run picks a free port, so that several runs can share a machine.
rendezvous=(--standalone --local-addr 127.0.0.1)
if [ "${NNODES:-1}" != 1 ] || [ -n "${PORT:-}" ]; then
    master=${MASTER_ADDR:-127.0.0.1} node=${NODE_RANK:-${SLURM_NODEID:-0}}
    # Unlike the static rendezvous, c10d restarts all nodes together.
    rendezvous=(--nnodes "${NNODES:-1}" --rdzv-backend c10d --rdzv-id selfsup
        --rdzv-endpoint "$master:${PORT:-29500}"
        --rdzv-conf "is_host=$((node == 0)),read_timeout=600")
    [ "$node" != 0 ] && [ "$master" != 127.0.0.1 ] || rendezvous+=(--local-addr "$master")
fi

PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$PYTHON" -m selfsup.cli.launch \
    "${rendezvous[@]}" --max-restarts "${MAX_RESTARTS:-3}" --nproc-per-node "$1" \
    -- "${@:2}"
