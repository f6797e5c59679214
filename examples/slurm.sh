#!/usr/bin/env bash
# tieredImageNet on two machines of four GPUs: sbatch slurm.sh DATA_FOLDER
# Submit it again after a time limit, and it goes on where it stopped.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=24:00:00
set -euo pipefail

export FSL_WORKSPACE=$PWD/fsl-workspace # Every machine must see this folder.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

on_all_gpus() {
  srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" -m fslcli "$@"
}

backbone=$(on_all_gpus pretrain --dataset tiered --data "$1" --recipe ier)
on_all_gpus benchmark "$backbone" --method teacher --method labelhalluc --method felmi --shot 5 -o tiered.html
