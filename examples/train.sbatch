#!/usr/bin/env bash
# Trains for as many turns in Slurm's queue as it takes. From the root of a checkout that has been built:
#
#   sbatch examples/train.sbatch examples/resnet50.yaml --out /shared/runs/resnet50
#
# Add what your site needs, such as --partition and --gpus-per-node, here or before the script's name.
# One task is one rank, so there should be as many on a node as it has GPUs.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --time=4:00:00
# The ranks save and exit on this signal, five minutes before the time is up.
#SBATCH --signal=USR1@300
# A requeued job, whether by this script, by preemption or by a node's failure, resumes by itself.
#SBATCH --requeue
#SBATCH --open-mode=append

# --wait ends a frozen rank, a minute after the others have given up on it.
srun --wait=60 "${SLUICE:-./sluice}" run "$@"
status=$?
if ((status == 128 + $(kill -l USR1))); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
