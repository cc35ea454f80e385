#!/bin/bash
# Submits a pre-training in three stages: short texts, then long texts, then a decay of the learning rate on the best
# data. Before them come a tokenizer and three shard sets. Running it again does what is left.
#
#   CORPUS=... BEST=... SHORT_STEPS=... LONG_STEPS=... DECAY_STEPS=... bash stages.sh [--dry-run] OUT
#
# A dry run checks every command and lists the jobs. It queues nothing, writes nothing and needs no Slurm.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/submitting.sh"
: "${CORPUS:?}" "${BEST:?}" "${SHORT_TOKENS:=512}" "${POSITIONS:=8192}" "${ROPE_BASE:=}"
for name in SHORT_STEPS LONG_STEPS DECAY_STEPS; do
    [[ ${!name:-} =~ ^[1-9][0-9]*$ ]] || { echo "error: Set $name to that stage's number of steps." >&2; exit 2; }
done

# Flags for `polyenc submit`, over the site profile. These and the _FLAGS below are split at spaces.
: "${DATA_JOB:=--cpus-per-task 16}" "${PRETRAIN_JOB:=--nodes 4 --gpus-per-node 8}" "${ARRAY:=32}"
# A stage inherits the settings of the one before it.
: "${TOKENIZER_FLAGS:=}" "${SHARD_FLAGS:=}" "${PRETRAIN_FLAGS:=}" "${LONG_FLAGS:=}" "${DECAY_FLAGS:=}"
set -o noglob

submit '' "$out/tokenizer" $DATA_JOB -- tokenizer "$CORPUS" "$BEST" --out "$out/tokenizer" $TOKENIZER_FLAGS
tokenizer=$job

# `shard NAME ARGUMENT...`. The short and the long set hold out the same documents, as their input and seed are equal.
sets=() sharded=''
shard() {
    submit "$tokenizer" "$out/shards/$1" $DATA_JOB --array "$ARRAY" -- \
        shard "${@:2}" --tokenizer "$out/tokenizer" --out "$out/shards/$1" $SHARD_FLAGS
    sets+=("$out/shards/$1") sharded+=" $job"
}
shard short "$CORPUS" --max-tokens "$SHORT_TOKENS"
shard long "$CORPUS" --long-texts --max-tokens "$POSITIONS"
shard best "$BEST" --long-texts --max-tokens "$POSITIONS"

# `stage NAME SET STEPS ARGUMENT...`. With --from-step, a stage refuses a parent whose length has changed.
from=() steps=0 job=''
stage() {
    local run=$out/runs/$1
    steps=$((steps + $3))
    submit "$sharded $job" "$run" $PRETRAIN_JOB -- \
        pretrain "${@:4}" "${from[@]}" --data "$out/shards/$2" --valid "${sets[@]}" --steps "$steps" --out "$run"
    from=(--from "$run" --from-step "$steps")
}
# 32,000 tokens for each of 32 GPUs.
stage 1-short short "$SHORT_STEPS" prose --set schedule=constant --global-batch-tokens 1024000 $PRETRAIN_FLAGS
stage 2-long long "$LONG_STEPS" --positions "$POSITIONS" ${ROPE_BASE:+--set "rope_base=$ROPE_BASE"} $LONG_FLAGS
stage 3-decay best "$DECAY_STEPS" --set schedule=wsd --set decay_share=1 $DECAY_FLAGS

if [[ $dry_run ]]; then printf %s "$plan"; else echo "$job"; echo "The model will be in $out/runs/3-decay/model." >&2; fi
