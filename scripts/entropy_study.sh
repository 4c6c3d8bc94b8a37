#!/usr/bin/env bash
# Asks where penalising entropy helps, and what makes a good partner for strangers. It trains in studies/entropy, and adds the
# matches of its runs to results/entropy.
#
# Usage: entropy_study.sh [STEP ...] [SWEEP FLAGS]
#   STEP         climbing penalty stag_hunt prisoners_dilemma lever spread ring publish; by default all, in that order
#   SWEEP FLAGS  such as --jobs 4
#
# SEEDS=N trains N seeds of each method, and FIRST=I starts at the I-th, so that several machines can share the work.
# A repeated command resumes. publish keeps the published matches of runs that are not on this machine.
set -euo pipefail
source "$(dirname "$(realpath "$0")")/usage.sh"
cd "$(dirname "$(realpath "$0")")/.."
source scripts/study_steps.sh
read_steps "climbing penalty stag_hunt prisoners_dilemma lever spread ring" publish "$@"
require_local_training

studies=studies/entropy
recipe=(--recipe tuned --recipe-version 2 --precision float32 --num-envs 32 --threads 1 --no-cuda)

train() { # DIRECTORY SEED_OFFSET SEED_COUNT "SWEEP FLAGS" [TRAINING FLAGS]: the caller sets $env_id and $sizes
    local first=$(($2 + ${FIRST:-1})) seeds sweep_flags
    mapfile -t seeds < <(seq "$first" $((first + ${SEEDS:-$3} - 1)))
    read -ra sweep_flags <<<"$4"
    scripts/sweep_seeds.sh "$env_id" --out "$studies/$1" --seeds "${seeds[@]}" "${sweep_flags[@]}" "${flags[@]}" \
        -- "${recipe[@]}" "${sizes[@]}" "${@:5}"
}

train_methods() { # DIRECTORY SEED_COUNT TIMESTEPS
    local curious=$studies/curious.py
    mkdir -p "$studies"
    [[ -e $curious ]] || scripts/python.sh scripts/apply_edit.py "Add curiosity" "$curious"
    train "$1/methods" 1000 "$2" "--methods base reco_neg=0.01 adaptive" --total-timesteps "$3"
    train "$1/methods" 1000 "$2" "--methods curious --script $curious" --total-timesteps "$3" --curiosity-coef 0.05
    train "$1/methods" 1000 "$2" "--methods base --grid ent-coef=0.1,0.3" --total-timesteps "$3" --no-anneal-ent-coef
    # These runs are also the pool, so their seeds differ from those of the held-out strangers.
    train "$1/pool" 2000 "$2" "--methods base" --total-timesteps "$3" --ent-coef 0 --snapshots 3
}

train_with_pool() { # DIRECTORY SEED_COUNT TIMESTEPS: each agent learns in half of the environments
    train "$1/fcp" 3000 "$2" "--methods base" --total-timesteps "$3" --partners "$studies/$1/pool"
}

train_matrix_game() {
    local env_id=$1 sizes=(--no-recurrent --num-steps 8 --bptt-steps 8 --num-minibatches 1)
    train_methods "$1" 20 7680
}

spread() {
    local env_id=simple_spread_v2 sizes=(--num-steps 32)
    train_methods spread 10 122880
    train_with_pool spread 5 245760
}

ring() {
    local env_id=envpool:JaxMARL/overcooked/coord_ring
    local sizes=(--num-steps 32 --shaping-timesteps 245760)
    train_methods ring 5 245760
    sizes=(--num-steps 32 --shaping-timesteps 491520)
    train_with_pool ring 5 491520
}

publish() {
    scripts/python.sh scripts/entropy_matches.py "$studies" results/entropy
    scripts/python.sh scripts/entropy_map.py results/entropy
}

for step in "${steps[@]}"; do
    if [[ $step == @(spread|ring|publish) ]]; then "$step"; else train_matrix_game "$step"; fi
done
