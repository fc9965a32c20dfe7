#!/usr/bin/env bash
# sbatch --nodes 8 scripts/train.slurm --job.config_file train_configs/llama3_70b.toml --job.dump_folder /shared/run
# Submit it from an environment that has torchtitan. The dump folder must be visible to every node.
#SBATCH --job-name=torchtitan
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -euo pipefail

hosts="$(scontrol show hostnames "$SLURM_JOB_NODELIST")"
# A store for each attempt: ranks that restart must not find the addresses of those that died.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# torchrun would give a rank one thread, for initializing weights and for an offloaded optimizer too.
ranks="${NGPU:-gpu}"
[[ $ranks =~ ^[0-9]+$ ]] || ranks="${SLURM_GPUS_ON_NODE:-8}"
threads=$((${SLURM_CPUS_ON_NODE:-1} / ranks))
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-$((threads > 0 ? threads : 1))}"
# Seconds for ranks to save after a SIGTERM to torchrun. Before PyTorch 2.13 it kills them after 30 regardless.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}"
srun torchrun \
    --nnodes "$SLURM_NNODES" --nproc_per_node "${NGPU:-gpu}" --max_restarts "${MAX_RESTARTS:-3}" \
    --rdzv_backend c10d --rdzv_endpoint "${hosts%%$'\n'*}:${RDZV_PORT:-29500}" --rdzv_id "$SLURM_JOB_ID" \
    -m torchtitan.train --checkpoint.enable "$@" &
job=$!

# Ten minutes before the time limit, ask this node's ranks to stop; all ranks then save and exit. They are
# signalled past torchrun, which does not pass this signal on.
stop_ranks() {
    local rank
    for rank in $(pgrep --uid "$UID" --full -- '-u -m torchtitan\.train'); do
        if grep -qzx "TORCHELASTIC_RUN_ID=$SLURM_JOB_ID" "/proc/$rank/environ"; then kill -USR1 "$rank"; fi
    done
}
trap stop_ranks USR1
# A trap ends `wait` early, so wait again for as long as the job lives.
until wait "$job"; do
    status=$?
    kill -0 "$job" 2>/dev/null || exit "$status"
done
