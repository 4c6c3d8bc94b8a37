#!/usr/bin/env bash
# The study of Lee et al. (2021), with our decentralised PPO beside its methods. Repeat the command to resume.
# Usage: baselines_study.sh [--full] [SWEEP FLAGS, such as --jobs 4 or --dry-run]
# The short study trains in studies/baselines and rewrites results/baselines. --full has the paper's size and its own directory.
set -euo pipefail
source "$(dirname "$(realpath "$0")")/usage.sh"
cd "$(dirname "$(realpath "$0")")/.."
source scripts/study_steps.sh

on_all="dqn ppo mappo rmappo maddpg"
if [[ ${1:-} == --full ]]; then
    shift
    out=studies/baselines_full results=$out/results
    seeds="101 102 103 104 105" other_seeds=$seeds
    reference=6e6 pong=1.2e6 invaders=6e6 tag=6e6 sequences=256 pong_episodes=3
    on_pong="$on_all dron" on_tag=$on_all
    on_team="$on_all coma commnet" replayed_on_team="drqn qmix" on_individual="dqn mappo rmappo"
    recipe=(--recipe source) unnormalised=""
else
    out=studies/baselines results=results/baselines
    seeds="101 102 103" other_seeds=101
    reference=307200 pong=307200 invaders=102400 tag=102400 sequences=32 pong_episodes=40
    on_pong="dron dqn mappo maddpg" on_tag="dqn mappo maddpg"
    on_team="dqn mappo" replayed_on_team="" on_individual="dqn mappo"
    recipe=(--recipe source --reading 1) unnormalised=commnet # the settings of the published runs
fi
flags=("$@")

train() { # ENV SEEDS METHODS TIMESTEPS [TRAINING FLAGS]
    [[ -n $3 ]] || return 0
    # shellcheck disable=SC2086 # the seeds and the methods are split into arguments
    scripts/sweep_seeds.sh "lee_$1" --out "$out" --seeds $2 --methods $3 "${flags[@]}" -- --threads 1 --total-timesteps "${@:4}"
}

train pong "$other_seeds" "$on_pong" "$pong"
train pong "$other_seeds" reco_neg "$pong" "${recipe[@]}"
train simple_reference "$seeds" "$on_all coma commnet" "$reference"
train simple_reference "$seeds" "$unnormalised" "$reference" --norm-messages False
train simple_reference "$seeds" "drqn qmix" "$reference" --minibatch-size "$sequences"
train simple_reference "$seeds" "base reco_neg" "$reference" "${recipe[@]}"
train space_invaders "$other_seeds" "$on_team" "$invaders"
train space_invaders "$other_seeds" "$replayed_on_team" "$invaders" --minibatch-size "$sequences"
train space_invaders "$other_seeds" reco_neg "$invaders" "${recipe[@]}"
train space_invaders "$other_seeds" "$on_individual" "$invaders" --env-kwargs reward=individual
train simple_tag "$other_seeds" "$on_tag" "$tag"
train simple_tag "$other_seeds" reco_neg "$tag" "${recipe[@]}"
train simple_reference "$seeds" base "$reference" --recipe tuned --recipe-version 1
train pong "$other_seeds" base "$pong" --recipe tuned --recipe-version 1
train space_invaders "$other_seeds" base "$invaders" --recipe tuned --recipe-version 1
train simple_tag "$other_seeds" base "$tag" --recipe tuned --recipe-version 1
[[ " $* " != *" --dry-run "* && " $* " != *" --slurm "* ]] || exit 0

# Simple Reference: self-play of each run, beside random play. Pong: every ordered pair of runs.
cross_play "$out/evaluation-simple_reference.json" "$out"/*_simple_reference_* -- --max-matches 0 --episodes 200
cross_play "$out/evaluation-pong.json" "$out"/*_pong_* -- --max-matches 2000 --episodes "$pong_episodes"
scripts/python.sh plot_results.py "$out" --out "$out/report"

new_draft "$(dirname "$results")"
mkdir "$draft/figures" "$draft/tables"
cp "$out"/report/{summary,runs}.csv "$draft"
add_to_draft() { # FILE SUBDIRECTORY: copies FILE without the prefix lee_
    cp "$1" "$draft/$2/${1##*/lee_}"
}
for file in "$out"/report/tables/*-{results,tests,agents,*-play,win-rates*}.md; do add_to_draft "$file" tables; done
for file in "$out"/report/figures/*{reference-results,reference-return-by-timestep,pong-cross-play,pong-distance-by-timestep}.png \
    "$out"/report/figures/*{invaders*-return,tag-return_*}-by-timestep.png; do add_to_draft "$file" figures; done
scripts/python.sh scripts/publish.py "$draft" "$results"
