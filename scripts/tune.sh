#!/usr/bin/env bash
# Base and the 40 settings of the ξ × κ grid.
# Usage: tune.sh ENV [--seeds 1 2 3] [--script PATH] [--grid NAME=A,B] [--out DIR] [--dry-run] [--slurm] [--help] [-- TRAINING FLAGS]
set -euo pipefail
scripts=$(dirname "$(realpath "$0")")
exec "$scripts/python.sh" "$scripts/sweep.py" tune "$@"
