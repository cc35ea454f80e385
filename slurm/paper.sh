#!/bin/bash
# Submits the experiments of Humeau et al. 2020: a tokenizer, two corpora, two pre-trainings, then each head on each
# task from each pre-trained model, and a table of results for each task. Running it again does what is left.
#
#   WIKIPEDIA=... BOOKS=... REDDIT=... CONVAI2_TRAIN=... CONVAI2_VALID=... bash paper.sh [--dry-run] OUT
#
# A dry run checks every command and lists the jobs. It queues nothing, writes nothing and needs no Slurm.
# A task (CONVAI2, DSTC7, UBUNTU, ARTICLE_SEARCH) runs if its _TRAIN is set. It may also have _VALID, _TEST,
# _ANSWERS (of the test file), _CANDIDATES (a shared pool) and _FORMAT.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/submitting.sh"
: "${WIKIPEDIA:?}" "${BOOKS:?}" "${REDDIT:?}"

# Flags for `polyenc submit`, over the site profile. These and the _FLAGS below are split at spaces.
# A fine-tuning batch of the paper's size has about enough tokens for one GPU.
: "${DATA_JOB:=--cpus-per-task 16}" "${PRETRAIN_JOB:=--nodes 4 --gpus-per-node 8}"
: "${EVALUATE_JOB:=${FINETUNE_JOB:---gpus-per-node 8}}" "${FINETUNE_JOB:=--gpus-per-node 1}"
: "${ARRAY:=32}" "${HEADS:=bi poly cross}"
: "${TOKENIZER_FLAGS:=}" "${SHARD_FLAGS:=}" "${PRETRAIN_FLAGS:=}" "${FINETUNE_FLAGS:=}"
set -o noglob

tasks=()
for task in convai2 dstc7 ubuntu article-search; do
    train=$(tr a-z- A-Z_ <<<"$task")_TRAIN
    if [[ ${!train:-} ]]; then tasks+=("$task"); else echo "$task is left out, since $train is not set." >&2; fi
done
((${#tasks[@]})) || { echo "error: Set at least one task's _TRAIN." >&2; exit 2; }

# `given FLAG KEY` adds the flag to $flags if the task has that variable.
given() {
    local name
    name=$(tr a-z- A-Z_ <<<"$task")_$2
    [[ -z ${!name:-} ]] || flags+=("$1" "${!name}")
}

submit '' "$out/tokenizer" $DATA_JOB -- tokenizer "$WIKIPEDIA" "$BOOKS" "$REDDIT" --out "$out/tokenizer" $TOKENIZER_FLAGS
tokenizer=$job

declare -A pretrained
for corpus in wikibooks reddit; do
    if [[ $corpus == reddit ]]; then inputs=("$REDDIT"); else inputs=("$WIKIPEDIA" "$BOOKS"); fi
    shards=$out/shards/$corpus run=$out/runs/$corpus
    submit "$tokenizer" "$shards" $DATA_JOB --array "$ARRAY" -- \
        shard "${inputs[@]}" --tokenizer "$out/tokenizer" --out "$shards" $SHARD_FLAGS
    # 32,000 tokens for each of 32 GPUs.
    submit "$job" "$run" $PRETRAIN_JOB -- \
        pretrain "$corpus" --data "$shards" --out "$run" --global-batch-tokens 1024000 $PRETRAIN_FLAGS
    pretrained[$corpus]=$job
done

[[ $dry_run ]] || mkdir -p "$out/results"
for task in "${tasks[@]}"; do
    runs=() finetuned='' flags=()
    given --train TRAIN; given --valid VALID; given --candidates CANDIDATES; given --format FORMAT
    for corpus in wikibooks reddit; do
        for head in $HEADS; do
            run=$out/runs/$task-$corpus-$head
            submit "${pretrained[$corpus]}" "$run" $FINETUNE_JOB -- \
                finetune "$task" --arch "$head" --init "$out/runs/$corpus" "${flags[@]}" --out "$run" $FINETUNE_FLAGS
            runs+=("$run") finetuned+=" $job"
        done
    done
    flags=("${runs[@]}")
    given --data TEST
    if ((${#flags[@]} > ${#runs[@]})); then given --answers ANSWERS; given --candidates CANDIDATES; given --format FORMAT; fi
    table=${out//%/%%}/results/$task
    submit "$finetuned" "$out/results" $EVALUATE_JOB --srun "output=$table.txt" --srun "error=$table.log" \
        --srun open-mode=truncate -- evaluate "${flags[@]}"
    [[ $dry_run ]] || echo "$job"
done
if [[ $dry_run ]]; then printf %s "$plan"; else echo "The tables will be in $out/results." >&2; fi
