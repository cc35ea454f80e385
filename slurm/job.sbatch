#!/bin/bash
# Written by `polyenc submit`. It can be edited, and given to sbatch by hand.
@directives@

say() { printf 'polyenc: %s\n' "$*" >&2; }

# USR1 is Slurm's warning of the time limit. TERM means that Slurm has ended or requeued the job itself.
# Either way the tasks are asked to save, and this shell waits for them.
warned='' ending='' step=''
on_warning() {
    [[ $warned ]] && return
    warned=1 woken=1
    say "The time limit is near, so the tasks are asked to stop."
    [[ $step ]] || return 0
    kill -USR1 "$step"
    # Tasks that hang must not hold the job until the limit, after which it could not requeue itself.
    { for _ in $(seq @patience@); do sleep 1 && kill -0 "$step" || exit; done; kill -TERM "$step"; } 2>/dev/null &
}
on_term() {
    ending=1 woken=1
    # Slurm signals the tasks itself, unless TERM was sent to this shell alone.
    [[ -z $step ]] || { sleep 2 && kill -USR1 "$step"; } 2>/dev/null &
}
trap on_warning USR1
trap on_term TERM

# Under its own id, the last task of an array would requeue all the others too.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
say "Job $job, start $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST at $(date '+%F %T')."
export POLYENC_STARTED_AT=$(date +%s)

set -e
trap 'say "The job stops, since its set-up failed at: $BASH_COMMAND"' ERR
cd @folder@
logs=@logs@
mkdir -p "$logs"
kept=$logs/${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}.sbatch
[[ -e $kept ]] || (umask @umask@ && cat "$0" >"$kept")

# Ranks take their number, device and port from Slurm, never from the shell that submitted the job.
unset RANK WORLD_SIZE LOCAL_RANK MASTER_PORT POLYENC_RENDEZVOUS
# Slurm expands its own node lists, and a node's name need not resolve.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_ADDR=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
export MASTER_ADDR=${MASTER_ADDR:-$first_node}
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK RAYON_NUM_THREADS=$SLURM_CPUS_PER_TASK
export SLURM_EXPORT_ENV=ALL
@setup@
trap - ERR
set +eu

# What has been saved so far.
progress() { printf '%s\n' @progress@ | cksum; }
submit_again=@submit_again@
# In a variable, since bash prints a killed command as it was written, and a URL may hold a secret.
command=(@command@)
# A training creates this file once it is finished. Exit code 0 alone may come from a wrapper.
export POLYENC_FINISHED_FILE=$logs/.$job.finished
must_confirm=@must_confirm@
# Each rank lists the hosts that it blames there.
export POLYENC_SUSPECTS_FOLDER=$logs/.$job.suspects
rm -rf "$POLYENC_SUSPECTS_FOLDER"

before=$(progress) code=75
if [[ -z $warned$ending ]]; then
    # srun does not inherit --cpus-per-task in every version of Slurm.
    srun --ntasks=$((SLURM_JOB_NUM_NODES * ${SLURM_NTASKS_PER_NODE:-1})) --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        @srun_options@ "${command[@]}" &
    step=$!
    while woken=''; wait "$step"; code=$?; [[ $woken ]]; do :; done
    step=''
fi

if ((code == 0)); then
    [[ $must_confirm == no || -e $POLYENC_FINISHED_FILE ]] && say "Finished." && exit 0
    say "The tasks ended without an error, but the work is not finished."
    code=1
fi
if [[ $ending ]]; then
    say "Slurm stopped the job unfinished. Unless Slurm has requeued it, resume with: $submit_again"
    exit 75
fi
if ((code == 2)); then
    say "The job stops, since starting again would not fix the error above."
    exit 2
fi

if [[ $(squeue --noheader --jobs="$job" --Format=PreemptTime) == *[0-9]* ]]; then
    what="was pre-empted"
elif [[ $warned ]]; then
    what="reached its time limit"
elif ((code == 75)); then
    what="was asked to stop"
else
    what="failed with exit code $code"
fi

# A host that is cut off blames the others, so only those with the most votes count.
most_blamed() {
    sort "$POLYENC_SUSPECTS_FOLDER"/* | uniq -c | sort -rn | awk 'NR == 1 {most = $1} $1 == most {print $2}'
}
blamed=$logs/.$job.blamed
if [[ $what == failed* ]]; then
    for host in $(most_blamed 2>/dev/null); do
        say "The ranks blame $host for this failure."
        echo "$host" >>"$blamed"
    done
fi
# A host that was blamed twice is left out, if Slurm finds that this script can run without it.
excluded=$(squeue --noheader --jobs="$job" --format=%x) left_out=''
for host in $(sort "$blamed" 2>/dev/null | uniq -d); do
    [[ $excluded ]] && scontrol show hostnames "$excluded" | grep -qFx "$host" && continue
    without=(--partition="$SLURM_JOB_PARTITION" --exclude="${excluded:+$excluded,}$host")
    if reason=$(grep -v '^#SBATCH --dependency' "$0" | sbatch --test-only "${without[@]}" 2>&1); then
        excluded=${excluded:+$excluded,}$host left_out=1
        say "$host has been blamed for two failures, so the job leaves it out from now on."
    else
        say "$host has been blamed for two failures, but the job cannot do without it ($reason)."
    fi
done

# A failure, or a stop with nothing gained, gets one more start from the same state. So does a change of hosts.
now=$(progress) setback=$logs/.$job.setback
if [[ $what == failed* || ($now == "$before" && $what != *pre-empted) ]]; then
    if [[ -z $left_out && $(cat "$setback" 2>/dev/null) == "$now" ]]; then
        say "The job $what, and has saved nothing since its last setback, so it stops here."
        [[ -z $warned ]] || say "It needs a longer --time, or a larger warning_seconds if the save was cut short."
        say "When the cause is fixed, resume with: $submit_again"
        exit "$code"
    fi
    echo "$now" >"$setback"
fi

say "The job $what, and requeues itself."
requeue() {
    trap '' TERM # Slurm sends it at once, and changes a job's nodes only after it is requeued.
    # Without Incomplete, this would revive a job that has just been cancelled.
    scontrol requeue Incomplete "$job" 2>&1 || return
    [[ -z $left_out ]] || scontrol update JobId="$job" ExcNodeList="$excluded" >&2 || say "Slurm kept the job's nodes."
}
for pause in 2 8 0; do
    reason=$(requeue) && exit 75
    [[ $ending ]] && exit 75
    sleep "$pause"
done
say "Slurm would not requeue the job ($reason). What it has saved is kept. Resume with: $submit_again"
exit "$code"
