#!/usr/bin/env bash
# sbatch recipes/accelerate/slurm.sbatch. A job that is pre-empted and queued again goes on from its last checkpoint.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export FIRST_NODE

# Single quotes, so that each node reads its own SLURM_NODEID.
srun bash -c 'exec accelerate launch --config_file recipes/accelerate/multi_node.yaml \
  --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * 8))" \
  --machine_rank "$SLURM_NODEID" --main_process_ip "$FIRST_NODE" \
  -m llmrl grpo --config recipes/gsm8k_grpo.yaml --resume_from_checkpoint'
