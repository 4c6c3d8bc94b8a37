#!/usr/bin/env bash
# Installs the project and runs every check but the exhaustive tests, which --all adds. Other flags go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

markers="not exhaustive"
flags=()
for flag in "$@"; do
    if [[ $flag == --all ]]; then markers=""; else flags+=("$flag"); fi
done

unset PYTHONDONTWRITEBYTECODE # so that only the modules that are imported are compiled, and only once
scripts/setup.sh -r requirements-dev.txt
scripts/setup.sh --no-deps envpool==1.4.0 # its dependencies are in requirements-dev.txt
export PATH="$PWD/.venv/bin:$PATH"
ruff check .
ruff format --check --exclude 'ppo_decentralised_*.py' .
ruff check --line-length 120 ppo_decentralised_*.py
ruff format --check --line-length 120 ppo_decentralised_*.py
shellcheck --external-sources --source-path=SCRIPTDIR scripts/*.sh .ci/run
mypy_output=$(mktemp)
trap 'rm "$mypy_output"' EXIT
mypy >"$mypy_output" 2>&1 & # beside the tests, since with an empty cache it takes minutes on one core
status=0
pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m "$markers" "${flags[@]}" || status=$? # a later -m replaces this one
wait $! || { cat "$mypy_output"; status=1; }
exit $status
