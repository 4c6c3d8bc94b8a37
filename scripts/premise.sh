#!/usr/bin/env bash
# Tests whether agents that penalise entropy are better and more reliable partners, under the tuned recipe.
# It trains in studies/premise, and rewrites results/premise.
#
# Usage: premise.sh [STEP ...] [SWEEP FLAGS]
#   STEP         spread foraging listener reference publish; by default all, in that order
#   SWEEP FLAGS  such as --jobs 4
#
# An environment's step tunes every method, base included, on two seeds. Each winner then trains on fresh seeds, and so do base and
# adaptive at their defaults. SEEDS=N trains only the first N of those. A repeated command resumes.
set -euo pipefail
source "$(dirname "$(realpath "$0")")/usage.sh"
cd "$(dirname "$(realpath "$0")")/.."
source scripts/study_steps.sh
read_steps "spread foraging listener reference" publish "$@"
require_local_training

studies=studies/premise
regularisers=(shannon ade ade_neg reco reco_neg gini_neg adaptive)

run_study() { # DIRECTORY ENV TIMESTEPS SEEDS
    local tuning=$studies/$1/tuning final=$studies/$1/final seeds
    local sweep=(scripts/sweep_seeds.sh "$2" "${flags[@]}")
    local shared=(-- --recipe tuned --recipe-version 1 --precision float32 --total-timesteps "$3")
    "${sweep[@]}" --out "$tuning" --seeds 1 2 --methods base --grid ent-coef=0.01,0,-0.01,-0.03 "${shared[@]}"
    "${sweep[@]}" --out "$tuning" --seeds 1 2 --methods "${regularisers[@]}" --xi 0.001 0.01 0.1 "${shared[@]}"
    mapfile -t seeds < <(seq 101 $((100 + ${SEEDS:-$4})))
    "${sweep[@]}" --out "$final" --seeds "${seeds[@]}" --methods base adaptive "${shared[@]}"
    "${sweep[@]}" --out "$final" --seeds "${seeds[@]}" --best-from "$tuning" "${shared[@]}"
}

spread() { run_study spread simple_spread_v2 3e5 20; }
foraging() { run_study foraging lbforaging:Foraging-8x8-2p-2f-v3 12e4 20; }
listener() { run_study listener simple_speaker_listener 3e5 8; }
reference() { run_study reference simple_reference 2e5 8; }

evaluate_setting() { # DIRECTORY: cross-play of a setting's runs with sampled actions, and self-play with greedy ones
    local out=${1%/}
    cross_play "$out/evaluation-sampled.json" "$out"/seed_* -- --no-random --max-matches 400 --episodes 50
    cross_play "$out/evaluation-greedy.json" "$out"/seed_* -- --no-random --max-matches 0 --episodes 50 --actions greedy
}

publish() {
    local study name setting
    new_draft results
    for study in "$studies"/*/final; do
        study=${study%/final} name=$(basename "${study%/final}")
        mkdir "$draft/$name"
        scripts/python.sh plot_results.py "$study/tuning" --out "$study/report/tuning"
        for setting in "$study"/final/*_*/*/; do evaluate_setting "$setting"; done
        scripts/python.sh plot_results.py "$study/final" --metric score --reference best_base --out "$study/report/final"
        cp "$study/report/tuning/runs.csv" "$draft/$name/tuning.csv"
        cp "$study/report/final/runs.csv" "$draft/$name"
        join_tables "$study"/report/final/tables/*-{results,tests,partners}.md >"$draft/$name/against-base.md"
        scripts/python.sh scripts/publish.py "$draft/$name" "results/premise/$name"
    done
}

for step in "${steps[@]}"; do "$step"; done
