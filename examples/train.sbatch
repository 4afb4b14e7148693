#!/usr/bin/env bash
# sbatch examples/train.sbatch examples/train.toml s3://bucket/run
#
# Trains in slots of four hours, and queues itself again until the run has finished. Each task is a
# rank, so keep as many tasks as GPUs. --mem=0 asks for all of a node's memory.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
config=$1 run=$2
program=(shardmill train --config "$config" --run-dir "$run")

# Slurm starts the ranks itself. torchrun would cut a last save short: in torch 2.11, after 30 s.
export MASTER_ADDR=$(hostname) MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE
train() {
    srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' bash "${program[@]}" &
    # A signal ends `wait` early.
    while wait $!; code=$?; kill -0 $! 2>/dev/null; do :; done
    return $code
}
status() { shardmill status "$run" 2>/dev/null; }
durable_step() { status | grep -o 'step [0-9]* is durable'; }
requeue() { echo "requeueing: $1"; scontrol requeue "$SLURM_JOB_ID"; exit; }

# If no node at all answers, it is the controller that is busy.
is_node_silent() {
    local nodes=$SLURM_JOB_NUM_NODES answers
    answers=$(timeout -s KILL 10 srun --overlap --ntasks="$nodes" --ntasks-per-node=1 echo | wc -l)
    ((0 < answers && answers < nodes))
}
check_nodes() { is_node_silent && is_node_silent && requeue "a node does not answer"; }
# srun waits for a dead node until Slurm gives it up, so ask the nodes whenever training stands still.
while sleep 10; do
    step=$(status | grep -o 'at step [0-9]*')
    [[ $step == "${last-}" ]] && check_nodes
    last=$step
done &
trap "kill $! 2>/dev/null" EXIT

is_out_of_time=
trap 'is_out_of_time=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

before=$(status) failures=0
while durable=$(durable_step); [[ ! $is_out_of_time ]]; do
    train || [[ $is_out_of_time ]] && break
    check_nodes
    [[ $(durable_step) == "$durable" ]] || failures=0
    ((++failures <= 3)) || { echo "the ranks keep failing with no new checkpoint"; exit 1; }
    echo "restarting the ranks"
done

after=$(status)
echo "$after"
case $after in
    finished*) ;;
    "$before") exit 1 ;; # This job did not get as far as the ledger.
    stopped*", by SIGUSR1"* | stopped*", by its time limit"*) requeue "the slot is over" ;;
    stopped*) ;; # By a STOP file or by scancel. After a preemption Slurm requeues it itself.
    *) [[ $is_out_of_time ]] && requeue "the slot is over, and the last save has failed" ;;
esac
