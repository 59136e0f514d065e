#!/usr/bin/env bash
# Submit a pretraining job that saves and requeues itself before its time runs out.
# Environment variables:
#   GPUS           Total number of ranks (default: 8).
#   GPUS_PER_NODE  Ranks per node (default: GPUS, up to 8).
#   CPUS_PER_TASK  CPU cores per rank (default: 12).
#   GRES           sbatch's --gres. Set it to empty to request no GPU.
#   MEM            Memory per node (default: 16G plus 8G per rank). Set it to empty to
#                  omit --mem.
#   SBATCH_ARGS    More sbatch options, such as '--time 4:00:00'.
set -euo pipefail

if [ "${1:-}" = --in-job ]; then
    MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    export MASTER_ADDR NNODES=$SLURM_JOB_NUM_NODES
    [ "$NNODES" = 1 ] || export PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
    status=0
    srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
        bash "$2/dist_train.sh" "$4" "$3" "${@:5}" || status=$?
    # 138 is the exit status after SIGUSR1, which Slurm sends before the time limit.
    [ $status != 138 ] || exec scontrol requeue "$SLURM_JOB_ID"
    exit $status
fi

if [ $# -lt 3 ]; then
    echo "usage: bash tools/slurm_train.sh PARTITION JOB CONFIG [train options]" >&2
    exit 2
fi
ranks=${GPUS:-8}
per_node=${GPUS_PER_NODE:-$((ranks < 8 ? ranks : 8))}
if ((ranks % per_node)); then
    echo "GPUS=$ranks must be a multiple of GPUS_PER_NODE=$per_node." >&2
    exit 2
fi
tools=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
gres=${GRES-gpu:$per_node}

# xargs splits words as a shell does, but does not execute anything in them.
if ! words=$(xargs -r printf '%s\n' <<< "${SBATCH_ARGS:+${SBATCH_ARGS//$'\\\n'/}}"); then
    echo "SBATCH_ARGS has a quote that is not closed on its line." >&2
    exit 2
fi
more=()
[ -z "$words" ] || mapfile -t more <<< "$words"

# Per node: 12 GB for data loaders, 4 GB for the cache and 8 GB per rank. Slurm rejects
# a job with two memory options, so omit --mem if the user gave one.
memory=${MEM-$((16 + 8 * per_node))G}
if grep -qE '^--mem(-per-[cg]pu)?(=|$)' <<< "$words" ||
    [ -n "${SBATCH_MEM_PER_NODE:-}${SBATCH_MEM_PER_CPU:-}${SBATCH_MEM_PER_GPU:-}" ]; then
    memory=
fi
exec sbatch --partition "$1" --job-name "$2" --nodes $((ranks / per_node)) \
    --ntasks-per-node 1 --cpus-per-task $((per_node * ${CPUS_PER_TASK:-12})) \
    ${gres:+--gres "$gres"} ${memory:+--mem "$memory"} --requeue --signal USR1@180 \
    --open-mode append --output '%x-%j.out' "${more[@]}" \
    "$tools/slurm_train.sh" --in-job "$tools" "$per_node" "${@:3}"
