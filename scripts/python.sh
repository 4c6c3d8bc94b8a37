#!/usr/bin/env bash
# Runs the checkout's Python: its .venv if it has one, else python3.
python=$(dirname "$(dirname "$(realpath "$0")")")/.venv/bin/python
[[ -x $python ]] || python=python3
exec "$python" "$@"
