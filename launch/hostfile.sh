#!/usr/bin/env bash
# A job on the nodes of a DeepSpeed hostfile, with the arguments of `dsquant train`:
#   launch/hostfile.sh HOSTFILE --deepspeed_config FILE.json --output DIR
# DeepSpeed reaches the nodes through pdsh and ssh. Without those, run this on each node, with
# NODE_RANK (its place in the hostfile, from 0) and MASTER_ADDR (the first node) set.
set -euo pipefail

hostfile=${1:?usage: hostfile.sh HOSTFILE ARGUMENTS...}
shift
if [[ ! -f $hostfile ]]; then # DeepSpeed would go on, on this node alone
  echo "hostfile.sh: there is no hostfile $hostfile" >&2
  exit 2
fi

options=(--hostfile "$hostfile" --master_port "${MASTER_PORT:-29500}")
if [[ -n ${NODE_RANK:-} ]]; then
  options+=(--no_ssh --node_rank "$NODE_RANK")
  : "${MASTER_ADDR:?set it to the address of the first node}"
fi
if [[ -n ${MASTER_ADDR:-} ]]; then
  options+=(--master_addr "$MASTER_ADDR")
fi
exec deepspeed "${options[@]}" "$(cd "$(dirname "$0")" && pwd)" "$@"
