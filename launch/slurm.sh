#!/usr/bin/env bash
#SBATCH --job-name=dsquant
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# Submit from the repository's root, with the arguments of `dsquant train`:
#   sbatch --nodes 2 --gpus-per-node 8 launch/slurm.sh --config FILE.yaml --output DIR
set -euo pipefail

nodes=$(scontrol show hostnames "${SLURM_JOB_NODELIST:?start this with sbatch}")
export NNODES=$SLURM_JOB_NUM_NODES
export MASTER_ADDR=${nodes%%$'\n'*}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
unset NODE_RANK # each node takes its own from Slurm

# sbatch runs a copy of this file, so its neighbours are found through the submitting folder.
exec srun --kill-on-bad-exit=1 "$SLURM_SUBMIT_DIR/launch/torchrun.sh" "$@"
