#!/usr/bin/env bash
# Five regularisers × All, BZ, CLR, EB and SR.
# Usage: ablate.sh ENV [--seeds 1 2 3] [--script PATH] [--grid NAME=A,B] [--out DIR] [--dry-run] [--slurm] [--help] [-- TRAINING FLAGS]
set -euo pipefail
scripts=$(dirname "$(realpath "$0")")
exec "$scripts/python.sh" "$scripts/sweep.py" ablate "$@"
