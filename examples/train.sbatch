#!/usr/bin/env bash
# sbatch examples/train.sbatch examples/train.toml s3://bucket/run
#
# Trains in slots of four hours, and queues itself again until the run has finished.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
config=$1 run=$2

before=$(shardmill status "$run" 2>/dev/null)

# Or restarted ranks can find the addresses of the dead ones.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# By default torchrun dies of SIGUSR1, and kills a rank that still saves 30 s after a signal.
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$(hostname):29500" --rdzv-id "$SLURM_JOB_ID" \
    --signals-to-handle SIGTERM,SIGUSR1 --shutdown-timeout 570 \
    -m shardmill.train --config "$config" --run-dir "$run"

# After a signal torchrun exits with 1 however well its ranks have ended, so ask the run.
after=$(shardmill status "$run")
echo "$after"
case $after in
    finished*) ;;
    "$before") exit 1 ;; # This job did not get as far as the ledger.
    stopped*", by SIGUSR1"* | stopped*", by its time limit"*) scontrol requeue "$SLURM_JOB_ID" ;;
    stopped*) ;; # By a STOP file or by scancel. After a preemption Slurm requeues it itself.
    *) exit 1 ;;
esac
