#!/usr/bin/env bash
# Eight methods train against each other, in 52 ordered pairs.
# Usage: round_robin.sh ENV [--seeds 1 2 3] [--script PATH] [--grid NAME=A,B] [--out DIR] [--dry-run] [--slurm] [--help] [-- TRAINING FLAGS]
set -euo pipefail
scripts=$(dirname "$(realpath "$0")")
exec "$scripts/python.sh" "$scripts/sweep.py" round-robin "$@"
