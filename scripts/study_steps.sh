# shellcheck shell=bash
# Functions of the scripts that produce results/. No step removes a file before its replacement is complete.

# cross_play FILE RUN_DIRECTORY ... -- [EVALUATION FLAGS]: evaluates only if a run has trained since FILE was written.
cross_play() {
    local file=$1 runs=() draft
    while shift && [[ $1 != -- ]]; do runs+=("$1"); done
    shift
    [[ ! -e $file || -n $(find "${runs[@]}" -name checkpoint.pt -newer "$file") ]] || return 0
    draft=$(dirname "$file")/draft-$(basename "$file")
    rm -f "$draft"
    scripts/python.sh scripts/evaluate.py "${runs[@]}" --cross-play --out "$draft" "$@" >"${file%.json}.txt"
    mv "$draft" "$file"
}

# new_draft DIRECTORY: sets $draft to an empty subdirectory of DIRECTORY for publish.py, and removes it on exit.
new_draft() {
    mkdir -p "$1"
    draft=$(mktemp -d "$1/.draft.XXXXXX")
    trap 'rm -rf "$draft"' EXIT
}

# read_steps "TRAINING STEPS" "LATER STEPS" ARGUMENT ...: sets $steps and $flags from a command line. With no step named, all run.
read_steps() {
    local argument
    steps=() flags=()
    for argument in "${@:3}"; do
        if [[ " $1 $2 " == *" $argument "* ]]; then
            steps+=("$argument")
        elif [[ $argument == -* ]] || ((${#flags[@]})); then
            flags+=("$argument")
        else
            echo "error: $argument is not a step; see --help" >&2
            exit 1
        fi
    done
    ((${#steps[@]})) && return
    read -ra steps <<<"$1"
    [[ " ${flags[*]} " =~ \ --(dry-run|slurm)\  ]] || read -ra steps <<<"$1 $2"
}

# require_local_training: exits if $flags would make a sweep return before its runs have finished.
require_local_training() {
    if [[ " ${flags[*]} " =~ \ --(dry-run|slurm)\  ]]; then
        echo "error: ${BASH_REMATCH[0]// /} cannot be used here, since each stage needs the results of the one before" >&2
        exit 1
    fi
}

# join_tables FILE ...: prints Markdown files with an empty line between them.
join_tables() { awk 'FNR == 1 && NR > 1 { print "" } 1' "$@"; }

dry_run() { [[ " ${flags[*]} " == *" --dry-run "* ]]; }
