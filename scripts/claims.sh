#!/usr/bin/env bash
# Runs the studies that test the dissertation's claims, into studies/claims, and rewrites their summaries in results/.
#
# Usage: claims.sh [--full] [STEP ...] [SWEEP FLAGS]
#   STEP         spread sizes invaders paddles robin finite crossplay publish; by default all, in that order
#   --full       the dissertation's seeds, lengths and grids, into studies/claims-full, where the summaries then stay
#   SWEEP FLAGS  such as --jobs 4 or --dry-run; with --slurm, run crossplay and publish once the jobs have ended
#
# A repeated command resumes. publish leaves an environment's results unchanged if one of their runs is missing.
# results/dissertation.md estimates the cost of both sizes.
set -euo pipefail
source "$(dirname "$(realpath "$0")")/usage.sh"
cd "$(dirname "$(realpath "$0")")/.."
source scripts/study_steps.sh

full=false arguments=()
for argument in "$@"; do
    if [[ $argument == --full ]]; then full=true; else arguments+=("$argument"); fi
done
read_steps "spread sizes invaders paddles robin finite" "crossplay publish" "${arguments[@]}"
if $full; then studies=studies/claims-full results=$studies/results; else studies=studies/claims results=results; fi

# run_study DIRECTORY KIND ENV SEEDS TIMESTEPS "FLAGS OF THE SMALL STUDY" [TRAINING FLAGS]
# --full ignores SEEDS, TIMESTEPS and the small study's flags.
# These environments default to --recipe source. The small studies in results/ have --reading 1.
run_study() {
    local small=(--)
    # Seeds from 101 played no part in developing the code.
    $full || read -ra small <<<"--seeds $(seq -s ' ' 101 $((100 + $4))) $6 -- --total-timesteps $5 --reading 1"
    scripts/python.sh scripts/sweep.py "$2" "$3" --out "$studies/$1" "${flags[@]}" "${small[@]}" "${@:7}"
}

# The full tuning grid and ablations hold every setting of the small studies.
run_full_studies() { run_study "$1" tune "$1" && run_study "$1" ablate "$1"; }

spread() { run_study simple_spread_v2 seeds simple_spread_v2 5 2e6 ""; }

sizes() {
    if $full; then run_full_studies simple_spread_v2; return; fi
    run_study simple_spread_v2 seeds simple_spread_v2 3 2e6 "--methods shannon reco_neg --xi 0.01 0.05 0.1"
}

invaders() {
    if $full; then run_full_studies space_invaders; return; fi
    run_study space_invaders seeds space_invaders 3 2e6 "--methods base shannon reco_neg"
    run_study space_invaders seeds space_invaders 3 2e6 "--methods reco_neg" --no-shift-logprobs
}

paddles() {
    if $full; then run_full_studies cooperative_pong; return; fi
    run_study cooperative_pong seeds cooperative_pong 1 1e6 "--methods base"
}

robin() {
    for env in boxing pong; do run_study "$env" round-robin "$env" 1 250e3 "--methods base shannon reco_neg=0.1"; done
}

finite() {
    if $full; then return; fi
    for env in simple_spread_v2 space_invaders; do run_study "finite/$env" tune "$env" 1 16384 ""; done
    # Four updates again, at a quarter of the cost. Each environment has its own Ω, which grows as far with 4 of them as with 16.
    run_study finite/cooperative_pong tune cooperative_pong 1 4096 "" --num-envs 4
}

crossplay() { # the six methods at their defaults, first two seeds, every ordered pair
    local out=$studies/simple_spread_v2/evaluation-crossplay.json runs=()
    if dry_run; then echo "crossplay would write $out" >&2; return; fi
    for method in base shannon_xi=-0.001 ade_xi=-0.005 ade_neg_xi=0.01_kappa=2 {reco_xi=,reco_neg_xi=-}0.001_kappa=20; do
        mapfile -t -O "${#runs[@]}" runs < <(compgen -G "$studies/simple_spread_v2/*/$method/seed_*" | sort -V | head -2)
    done
    ((${#runs[@]} == 12)) || { echo "error: crossplay needs two seeds of each method; run spread first" >&2; exit 1; }
    cross_play "$out" "${runs[@]}" --
}

write_summary() { # NAME DIRECTORY: copies the published part of an environment's report to DIRECTORY
    local report=$studies/reports/$1 run
    scripts/python.sh plot_results.py "$studies/$1" --out "$report"
    mkdir "$2"
    cp "$report/runs.csv" "$2"
    [[ $1 == finite ]] || cp "$report"/{summary.csv,tables/*.md,figures/*.png} "$2"
    rm -f "$2"/*{clipfrac,omega,at_bound,by-episode,unfinished}*.png # these stay in the full report
    [[ $1 == simple_spread_v2 ]] || return 0
    run=$(compgen -G "$studies/$1/*/reco_neg_xi=-0.001_kappa=20/seed_*" | sort -V | sed -n 1p) || return 0
    scripts/python.sh scripts/evaluate.py "$run" --video "$2/play.gif" --out "$studies/reports/video" >/dev/null
}

publish() {
    dry_run || new_draft "$results"
    for name in simple_spread_v2 space_invaders cooperative_pong boxing pong finite; do
        [[ -d $studies/$name ]] || continue
        if dry_run; then echo "publish would rewrite $results/$name from $studies/$name" >&2; continue; fi
        write_summary "$name" "$draft/$name"
        scripts/python.sh scripts/publish.py "$draft/$name" "$results/$name" || status=1
    done
}

status=0
for step in "${steps[@]}"; do "$step"; done
((status == 0))
