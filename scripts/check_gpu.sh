#!/usr/bin/env bash
# Runs the GPU's tests and benchmarks within ten minutes, counts the launches in an update, and prints the table of docs/gpu.md.
# It needs requirements-dev.txt, and a JAX that is built for CUDA.
# Usage: check_gpu.sh [--minutes N] [--rehearse]
# With --rehearse it goes through every step on a CPU with tiny runs, to test the command itself.
set -euo pipefail
scripts=$(dirname "$(realpath "$0")")
source "$scripts/usage.sh"
cd "$scripts/.."
exec "$scripts/python.sh" -m benchmarks.gpu_check "$@"
