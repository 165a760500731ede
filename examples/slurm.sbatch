#!/bin/bash
# The paper's JiT recipe on two nodes. Submit it as: sbatch examples/slurm.sbatch SHARDS CHECKPOINT OUT
# Five minutes before its time runs out, the job saves and queues itself again.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
# `cafm check` says how much host memory checkpoints take. The rest is for the loaders and the page cache.
#SBATCH --mem=256G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Slurm 22.05 to 23.02 does not pass --cpus-per-task on to srun.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=8 \
    --rdzv-backend=c10d --rdzv-endpoint="$head_node:29500" --rdzv-id="$SLURM_JOB_ID" \
    -m cafm train --gin=gin/jit_h16.gin --set "DATA=$1" --set "INIT=$2" --out "$3" &
job=$!

# The signal goes to this node's ranks, which are torchrun's children: torchrun itself would allow them only
# 30 seconds. One rank is enough to make all save.
trap 'pkill -USR1 -P "$(pgrep -d, -u "$USER" -x "torchrun|pt_elastic")"; wait "$job"; scontrol requeue "$SLURM_JOB_ID"' USR1
wait "$job"
