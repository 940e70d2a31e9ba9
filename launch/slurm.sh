#!/bin/bash
# Runs a study under Slurm with the active environment's Python, and requeues it at the time limit.
#
#   sbatch --nodes=2 --gpus-per-node=4 launch/slurm.sh --config=paper --workdir=runs/paper
#   bash launch/slurm.sh --dry-run --config=paper
#
#SBATCH --job-name=ltd-jax
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --output=ltd-jax-%j.log
#SBATCH --open-mode=append

set -uo pipefail
is_dry_run=false is_time_limit_reached=false is_stop_requested=false is_distributed=false

command=(python -m ltd_jax.main)
for argument in "$@"; do
  if [[ $argument == --dry-run ]]; then is_dry_run=true; else command+=("$argument"); fi
done
# When a job is cancelled or preempted, srun can also receive SIGTERM, and then kills its tasks before they save.
# One node needs no srun. On several, srun runs in its own process group, and ignores SIGTERM where supported.
if ((${SLURM_JOB_NUM_NODES:-1} > 1)); then
  is_distributed=true
  # Some versions of srun do not inherit the job's CPU count.
  srun_command=(setsid srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")
  if [[ $(srun --help 2>&1) == *--ignore-signals* ]]; then srun_command+=(--ignore-signals=TERM); fi
  command=("${srun_command[@]}" "${command[@]}" --distributed)
  # Under Slurm, JAX defaults to one GPU per process.
  if [[ ${SLURM_GPUS_ON_NODE:-} ]]; then
    JAX_LOCAL_DEVICE_IDS=$(seq -s, 0 $((SLURM_GPUS_ON_NODE - 1)))
    export JAX_LOCAL_DEVICE_IDS
  fi
fi

if $is_dry_run; then
  printf '%q ' "${command[@]}"
  echo
  exit
fi
if [[ ! ${SLURM_JOB_ID:-} ]]; then
  echo "error: This is a batch script. Submit it: sbatch $0 --config=..." >&2
  exit 1
fi

stop_study() {
  is_stop_requested=true
  if [[ ! ${child_pid:-} ]]; then return; fi
  # scancel signals srun's tasks, and not srun. It fails on a cancelled job, whose tasks Slurm has signaled.
  if $is_distributed; then scancel --signal=TERM "$SLURM_JOB_ID"; else kill -TERM "$child_pid"; fi 2>/dev/null
}
trap 'is_time_limit_reached=true; stop_study' USR1
trap 'is_time_limit_reached=false; stop_study' TERM

"${command[@]}" &
child_pid=$!
if $is_stop_requested; then stop_study; fi
while kill -0 "$child_pid" 2>/dev/null; do wait "$child_pid"; done
wait "$child_pid"
exit_status=$?

# Any nonzero status, because the signal can kill a host during startup. A real failure recurs and ends the job.
if $is_time_limit_reached && ((exit_status != 0)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$exit_status"
