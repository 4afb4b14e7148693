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
config=$1 run=$2 nodes=$SLURM_JOB_NUM_NODES
program=(shardmill train --config "$config" --run-dir "$run")

# Slurm starts the ranks itself. torchrun would cut a last save short: in torch 2.11, after 30 s.
export MASTER_ADDR=$(hostname) MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$((nodes * SLURM_NTASKS_PER_NODE)) LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE
train() {
    srun --kill-on-bad-exit --ntasks="$WORLD_SIZE" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' bash "${program[@]}" &
    # A signal ends `wait` early.
    while wait $!; code=$?; kill -0 $! 2>/dev/null; do :; done
    return $code
}
status() { shardmill status "$run" 2>/dev/null; }
durable_step() { status | grep -o 'step [0-9]* is durable'; }
is_preempted() { scontrol show job "$SLURM_JOB_ID" | grep -q ' PreemptTime=[0-9]'; }
requeue() { echo "requeueing: $1"; scontrol requeue "$SLURM_JOB_ID"; exit; }

# If no node at all answers, it is the controller that is busy.
is_node_silent() {
    local answers probe=(--overlap --cpu-bind=none --nodes="$nodes" --ntasks="$nodes")
    answers=$(timeout -s KILL 10 srun "${probe[@]}" --ntasks-per-node=1 echo | wc -l)
    ((0 < answers && answers < nodes))
}
check_nodes() { is_node_silent && is_node_silent && requeue "a node does not answer"; }
# srun waits for a dead node until Slurm gives it up, so ask the nodes whenever training stands still.
watch_nodes() {
    while sleep 10; do
        step=$(status | grep -o 'at step [0-9]*')
        [[ $step == "${last-}" ]] && check_nodes
        last=$step
    done
}
watch_nodes &
# The node that runs this script can die too, so another one watches as well.
if ((nodes > 1)); then
    watch="$(declare -p run nodes; declare -f); trap '' USR1; watch_nodes"
    srun --overlap --nodes=1 --ntasks=1 --ntasks-per-node=1 --exclude="$SLURMD_NODENAME" \
        bash -c "$watch" 2>/dev/null &
fi
trap "kill $(jobs -p | xargs) 2>/dev/null" EXIT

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
    # Slurm takes a preempted job that ends within its GraceTime for a finished one.
    stopped*", by SIGTERM"*) if is_preempted; then requeue "it has been preempted"; fi ;;
    stopped*) ;;
    *) [[ $is_out_of_time ]] && requeue "the slot is over, and the last save has failed" ;;
esac
