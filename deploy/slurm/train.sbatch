#!/bin/bash
# sbatch --job-name=my-model --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --time=24:00:00 train.sbatch train.py
#SBATCH --requeue
#SBATCH --open-mode=append

export OTEL_EXPORTER_OTLP_ENDPOINT="${OTEL_EXPORTER_OTLP_ENDPOINT:-http://monitor:4317}"
export OTEL_METRIC_EXPORT_INTERVAL=15000

# What `torch.distributed.init_process_group` reads.
MASTER_ADDR="${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}"
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)) WORLD_SIZE="$SLURM_NTASKS"

# At the time limit and on scancel, Slurm sends SIGTERM well before SIGKILL, so the run needs no --signal.
# Nor --kill-on-bad-exit: its SIGKILL would leave no sign of which rank died first.
srun bash -c \
  'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec opentelemetry-instrument python "$@"' task "$@"
code=$?

# OTEL_TRAIN_END_HUNG_AFTER has ended the job.
if ((code == 124 && ${SLURM_RESTART_COUNT:-0} < 3)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
