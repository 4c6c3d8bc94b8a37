#!/usr/bin/env bash
# Tries readings of the method, into studies/readings, and rewrites the directories of results/ whose runs are there.
#
# Usage: readings.sh [STEP ...] [SWEEP FLAGS]
#   STEP         sizes rivals ablations overflow invaders publish; by default all, in that order
#   SWEEP FLAGS  such as --jobs 4 or --dry-run
#
# The first four steps train small networks on Simple Spread, and take over an hour of one core. invaders has the dissertation's sizes,
# and takes 15 hours or more; STOP_AT=N ends its runs after N timesteps. A repeated command carries on where it stopped.
set -euo pipefail
source "$(dirname "$(realpath "$0")")/usage.sh"
cd "$(dirname "$(realpath "$0")")/.."
source scripts/study_steps.sh
read_steps "sizes rivals ablations overflow invaders" publish "$@"

studies=studies/readings
# The tuned recipe, smaller still. It keeps the dissertation's rollout, clip and shared gradient clip, which decide what Ω does.
small=(--recipe tuned --recipe-version 1 --num-steps 256 --clip-coef 0.1 --no-separate-clips --learning-rate 1e-2
    --precision float32 --encoder-size 32 --actor-size 32 --critic-size 32)

study() { # DIRECTORY KIND "SWEEP FLAGS" [TRAINING FLAGS]
    local own
    read -ra own <<<"$3"
    scripts/python.sh scripts/sweep.py "$2" simple_spread_v2 --out "$studies/$1" "${own[@]}" "${flags[@]}" -- "${small[@]}" "${@:4}"
}
three_seeds() { study "$1" "$2" "--seeds 101 102 103 $3" --total-timesteps 3e5 "${@:4}"; }

sizes() {
    three_seeds sizes seeds "--xi 0.01 0.05 0.2"
    three_seeds sizes seeds "--methods reco_neg=0.01 --kappa 2"
}

rival() { # READING "METHODS": each part of its name is a patch to reading 1
    local copy=$studies/scripts/reading_$1.py part
    mkdir -p "$studies/scripts"
    cp ppo_decentralised_ram.py "$copy"
    for part in ${1//_/ }; do [[ $part == 1 ]] || patch --silent "$copy" "results/readings/$part.patch"; done
    three_seeds "rivals/$1" seeds "--script $copy --methods $2" --reading 1
    [[ $2 != *reco_neg* ]] || three_seeds "rivals/$1" seeds "--script $copy --methods reco_neg=0.01 --kappa 2" --reading 1
}

rivals() { # each reading runs only the methods that it changes
    local shannon="shannon=0.05 shannon=0.2" ade="ade=0.05 ade_neg=0.05" reco="reco=0.05 reco_neg=0.05"
    rival 1 "$shannon $ade $reco"
    rival C "$shannon $ade"
    rival B2_C "$reco"
    rival B2 "$reco"
    rival A "$ade"
    rival B1 "$shannon $ade $reco"
}

ablations() {
    three_seeds ablations seeds "--methods base"
    three_seeds ablations ablate "--xi 0.01"
}

overflow() { # runs are meant to fail here, so the launcher's status 1 is no error
    for reading in 1 2; do
        study "overflow/$reading" tune "--seeds 101" --total-timesteps 1e5 --no-bound-omega --reading "$reading" || (($? == 1))
    done
}

invaders() { # the start of the dissertation's schedule
    local sweep=(scripts/sweep_seeds.sh space_invaders --out "$studies/invaders" --seeds 101 102 103 "${flags[@]}")
    local shared=(-- --stop-at "${STOP_AT:-8e6}")
    "${sweep[@]}" --methods base reco_neg "${shared[@]}"
    # With six actions, these flags turn RECO's sum into a mean, which is B2. At so small a ξ, Ω matters only if it adds up.
    "${sweep[@]}" --methods reco_neg --xi 0.000167 --kappa 120 "${shared[@]}" --base-zeta -1.02 --reading 1
}

keep() { # STUDY "ENDS OF NAMES" [REPORT FLAGS]: results/STUDY gets the report's runs.csv, and its tables and figures of these names
    local report=$studies/report/$1 name
    [[ -d $studies/$1 ]] || return 0
    scripts/python.sh plot_results.py "$studies/$1" --out "$report" "${@:3}"
    mkdir "$draft/$1"
    cp "$report/runs.csv" "$draft/$1"
    for name in $2; do cp "$report"/*/*-"$name" "$draft/$1"; done
    scripts/python.sh scripts/publish.py "$draft/$1" "results/$1"
}

compare_readings() {
    local report=$studies/report out=$draft/readings
    [[ -d $studies/sizes ]] || return 0
    mkdir "$out"
    scripts/python.sh plot_results.py "$studies/sizes" --out "$report/sizes"
    cp "$report"/sizes/figures/*-sensitivity.png "$out"
    scripts/python.sh plot_results.py "$studies/sizes" "$studies/rivals" --metric score --reference best_base --out "$report/all"
    cp "$report/all/runs.csv" "$out"
    join_tables "$report"/all/tables/*-{results,tests}.md >"$out/against-base.md"
    scripts/python.sh scripts/publish.py "$out" results/readings
}

publish() {
    if dry_run; then echo "publish would rewrite results/ from $studies" >&2; return; fi
    new_draft results
    keep ablations "ablations.md results.md"
    keep overflow failures.md
    keep invaders "results.md against-base.md return-by-timestep.png entropy-by-timestep.png" --reference base
    compare_readings
}

for step in "${steps[@]}"; do "$step"; done
