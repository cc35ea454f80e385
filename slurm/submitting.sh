# Sourced by paper.sh and stages.sh. It reads their arguments into $dry_run and $out, and defines `submit`.
dry_run='' folders=()
for word; do if [[ $word == --dry-run ]]; then dry_run=1; else folders+=("$word"); fi; done
[[ ${#folders[@]} == 1 && $folders != -* ]] || { echo "usage: bash ${0##*/} [--dry-run] OUT" >&2; exit 2; }
out=${folders[0]}

# `submit AFTER WRITES ARGUMENT...` runs `polyenc submit` after the jobs in AFTER, and sets $job.
assumed=() plan=''
submit() {
    local after=() id
    for id in $1; do after+=(--after "$id"); done
    if [[ $dry_run ]]; then
        # The scripts are not shown, so neither is the note about their logs.
        plan+=$(polyenc submit --dry-run "${assumed[@]}" "${@:3}" 2> >(grep -v '^This script logs' >&2) | list_jobs)$'\n'
        assumed+=(--assume "$2") job=''
    else
        job=$(polyenc submit "${after[@]}" "${@:3}")
    fi
}
list_jobs() {
    awk '/^#SBATCH --job-name=/ { printf "%s%-40s", separator, substr($2, 12); separator = "\n" }
         /^#SBATCH --(partition|nodes|gpus-per-node|cpus-per-task|mem|time|array)=/ { printf " %s", $2 }'
}
