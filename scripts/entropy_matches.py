#!/usr/bin/env python3
"""Plays the finished runs of entropy_study.sh, and merges their matches into one CSV file for each environment.

Usage: entropy_matches.py STUDIES RESULTS. A match is identified by its runs' methods and seeds, so the matches that were
published from other machines are kept.
"""

import hashlib
import io
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

sys.path[0] = str(Path(__file__).resolve().parents[1])

from decentralised_ppo.analysis.groups import group_by  # noqa: E402
from decentralised_ppo.errors import Stop, command, file_errors  # noqa: E402
from decentralised_ppo.evaluation.cli import main as evaluate  # noqa: E402
from decentralised_ppo.storage.atomic_write import write_atomic  # noqa: E402
from decentralised_ppo.storage.migrations import get_hashed_settings  # noqa: E402
from decentralised_ppo.storage.run_config import read_config, read_json  # noqa: E402
from decentralised_ppo.storage.run_search import find_run_directories  # noqa: E402
from scripts.entropy_map import ACTION_MODES, ENVS, FCP, MATCH_KEY, REFERENCE, read_matches  # noqa: E402


class FinishedRun(NamedTuple):
    directory: Path
    method: str
    seed: int
    settings_hash: str  # of its code and its settings, without the seed


def compute_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def list_finished_runs(directory: Path) -> Iterator[FinishedRun]:
    for run_directory in find_run_directories([directory]):
        config = read_config(run_directory)
        if config["status"] == "finished":
            settings, regulariser = get_hashed_settings(config["settings"]), config["settings"]["regulariser"][0]
            seed, pool_name = settings.pop("seed"), settings.pop("partners", "")
            method = FCP if pool_name else f"bonus_{settings['ent_coef']:g}" if regulariser == "base" else regulariser
            pool_size = pool_name.partition("-")[0]  # each machine trains a pool of its own
            yield FinishedRun(run_directory, method, seed, compute_hash([config["code"], settings, pool_size]))


def read_final_entropy(run_directory: Path) -> float:
    """Return the mean over the agents, and over the last tenth of the updates."""
    entropies = pd.read_csv(run_directory / "updates.csv").filter(regex="^entropy_")
    return float(entropies.tail(max(len(entropies) // 10, 1)).mean().mean())


def play_matches(directory: Path, runs: Sequence[FinishedRun], actions: str) -> Iterator[dict[str, Any]]:
    """Yield a row for each match among `runs`. The evaluation file is kept in `directory`, so it is played only once."""
    env = ENVS[directory.name]
    max_matches = len(runs) ** 2 if runs[0].method == FCP else env.max_matches
    flags = f"--actions {actions} --episodes {env.episodes} --num-envs {env.episodes} --max-matches {max_matches} --threads 1"
    flags += " --cross-play --no-random" if len(runs) > 1 else ""
    path = directory / f"evaluation-{runs[0].method}-{actions}-{compute_hash([flags, [run[1:] for run in runs]])}.json"
    with redirect_stdout(io.StringIO()):
        if not path.exists() and evaluate([*(str(run.directory) for run in runs), "--out", str(path), *flags.split()]):
            raise Stop(f"the {runs[0].method} runs of {directory} could not be evaluated")
    evaluation = read_json(path)
    run_by_seed = {run.seed: run for run in runs}
    players = [run_by_seed[player["settings"]["seed"]] for player in evaluation["players"]]
    for match in evaluation["matches"]:
        first, second = (players[index] for index in match["seats"])
        yield dict(zip(MATCH_KEY, (actions, first.method, first.seed, second.method, second.seed))) | {
            "team_score": match["team_score"]["mean"],
            "entropy": read_final_entropy(first.directory) if first is second else None,
            "settings_hash": first.settings_hash,
        }


def collect_matches(directory: Path) -> pd.DataFrame:
    """Each self-play method meets its own other seeds. Runs with a pool meet the reference's runs."""
    runs_by_method = group_by(sorted(list_finished_runs(directory)), lambda run: run.method)
    rows: list[dict[str, Any]] = []
    for method, runs in runs_by_method.items():
        if len({run.settings_hash for run in runs}) > 1:
            raise Stop(f"{directory} has {method} runs of several settings; move all but one setting out of it")
        players = [*runs, *(runs_by_method.get(REFERENCE, []) if method == FCP else [])]
        for actions in ACTION_MODES:
            rows += [row for row in play_matches(directory, players, actions) if method in (row["method"], row["other_method"])]
    return pd.DataFrame(rows)


def merge_matches(path: Path, new_matches: pd.DataFrame) -> None:
    """Add `new_matches` to the file `path`. They replace the rows that have the same key."""
    matches = pd.concat([read_matches(path), new_matches]) if path.exists() else new_matches
    hash_counts = matches.groupby("method")["settings_hash"].nunique()
    if hash_counts.max() > 1:
        raise Stop(f"{path} has {hash_counts.idxmax()} runs of other settings or code; delete that file to replace its results")
    matches = matches.drop_duplicates(MATCH_KEY, keep="last").sort_values(MATCH_KEY)
    with file_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, matches.to_csv(index=False, float_format="%.5g").encode())


@command
def main(argv: list[str]) -> int:
    if len(argv) != 2:
        raise Stop("give the directory of the study and the directory of its results")
    studies, results = map(Path, argv)
    for name in ENVS:
        if (studies / name).is_dir() and len(matches := collect_matches(studies / name)):
            merge_matches(results / f"{name}.csv", matches)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
