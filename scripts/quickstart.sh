#!/usr/bin/env bash
# Installs the project, trains a team on Simple Spread, and writes its report and a GIF. Flags go to the training script.
set -euo pipefail
source "$(dirname "$(realpath "$0")")/usage.sh"
cd "$(dirname "$0")/.."

scripts/setup.sh
echo "Random play has a team return of about -42. Watch it rise past -20."
.venv/bin/python ppo_decentralised_ram.py --env-id simple_spread --recipe tuned --total-timesteps 80_000 --run-dir runs/quickstart "$@"
.venv/bin/python plot_results.py runs/quickstart --out runs/quickstart-report &
video=runs/quickstart-film/play.gif
[[ -e $video ]] || .venv/bin/python scripts/evaluate.py runs/quickstart --video "$video" --out runs/quickstart-film >/dev/null
wait $!

printf '\nFrom %q:\n' "$PWD"
cat <<END
  the report   open runs/quickstart-report/report.html in a browser
  the agents   open $video
  the curves   .venv/bin/tensorboard --logdir runs
END
