#!/usr/bin/env bash
# One node of a job. Run it on each node, with the arguments of `dsquant train`:
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/torchrun.sh --config FILE.yaml --output DIR
# NPROC_PER_NODE defaults to one rank per GPU, and MASTER_PORT to 29500.
set -euo pipefail

exec torchrun \
  --nnodes "${NNODES:?set it to the number of nodes}" \
  --node_rank "${NODE_RANK:-${SLURM_NODEID:?set NODE_RANK to the number of this node, from 0}}" \
  --master_addr "${MASTER_ADDR:?set it to the address of node 0}" \
  --master_port "${MASTER_PORT:-29500}" \
  --nproc_per_node "${NPROC_PER_NODE:-gpu}" \
  "$(dirname "$0")" "$@"
