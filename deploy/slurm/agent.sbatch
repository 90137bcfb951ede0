#!/bin/sh
#SBATCH --job-name=tunefarm-agent
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@60
#SBATCH --requeue
#
# Lends one GPU to a farm until no work has come for five minutes. It needs no root, only a virtual environment.
#
#   TUNEFARM_TRACKER=tls://... sbatch --array=1-8 deploy/slurm/agent.sbatch
set -eu

: "${TUNEFARM_TRACKER:?set it to the address that the tracker prints}"
# With exec, the signal for a time limit or a pre-emption reaches the agent, which hands its lease back.
exec "${TUNEFARM_VENV:-$HOME/tunefarm}/bin/tunefarm" agent \
    --token-file "${TUNEFARM_TOKEN_FILE:-$HOME/.tunefarm-agent-token}" \
    --idle-exit "${TUNEFARM_IDLE_EXIT:-300}" \
    "$@"
