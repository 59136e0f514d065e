#!/usr/bin/env bash
# Check exports and their configs in real mmdet, mmseg and detectron2, and check the
# checkpoint readers against real Haiku and published weights. It needs micromamba. The
# first run creates about 8 GB of environments in $SELFSUP_ENVS.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
export SELFSUP_ENVS=${SELFSUP_ENVS:-$PWD/.envs}

make() {  # NAME, conda packages, then the arguments of each pip call
    local home=$SELFSUP_ENVS/$1 packages
    [ -e "$home/ready" ] && return
    read -ra packages <<< "$2"
    micromamba create --quiet --yes --prefix "$home" -c conda-forge "${packages[@]}"
    for call in "${@:3}"; do
        read -ra packages <<< "$call"
        "$home/bin/python" -m pip install --quiet "${packages[@]}"
    done
    touch "$home/ready"
}
make openmmlab 'python=3.10 mmcv=2.1.0=cpu* mmdet torchvision numpy<2 setuptools<80 pip' \
    '--no-deps mmsegmentation mmpretrain' \
    'prettytable ftfy regex einops modelindex mat4py importlib-metadata'
make detectron2 'python=3.12 detectron2=*=cpu*'
make haiku 'python=3.12 pip' 'dm-haiku jax dill'

exec bash tools/run_tests.sh -m downstream "$@"
