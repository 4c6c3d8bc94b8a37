#!/usr/bin/env python3
"""Moves a study's new summaries from a draft directory into results/, unless that would drop a published result.

Usage: publish.py DRAFT RESULTS. claims.sh and baselines_study.sh call it, with a draft on the same disk as the results.
"""

import csv
import sys
from pathlib import Path, PurePath

sys.path[0] = str(Path(__file__).resolve().parents[1])

from decentralised_ppo.errors import Stop, command, file_errors  # noqa: E402
from decentralised_ppo.storage.run_config import wrap_parse_errors  # noqa: E402

REPORT_PATTERNS = ("*-*.md", "*-*.png")  # a report names each table and figure ENV-SUBJECT, which excludes a README


def read_ended_runs(directory: Path) -> dict[tuple[str, ...], str]:
    """Return the paths of the finished and failed runs in `directory`/runs.csv.

    The key is the hash of a run's conditions, its method and its seed, since the rest of its path may differ by machine.
    """
    path = directory / "runs.csv"
    runs: dict[tuple[str, ...], str] = {}
    if not path.exists():
        return {}
    with wrap_parse_errors(path), path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            if row["status"] in ("finished", "failed"):
                conditions, method, seed = PurePath(row["folder"]).parts[-3:]
                runs[conditions.rpartition("_")[2], method, seed] = row["folder"]
    return runs


def find_files(directory: Path, *patterns: str) -> set[Path]:
    return {path.relative_to(directory) for pattern in patterns for path in directory.rglob(pattern) if path.is_file()}


def check_no_results_lost(draft: Path, results: Path) -> None:
    published, local = read_ended_runs(results), read_ended_runs(draft)
    hint = "or delete the directory's runs.csv to replace its results regardless"
    if missing := [path for run, path in published.items() if run not in local]:
        raise Stop(
            f"{results} is left as it is, since {len(missing)} of its {len(published)} runs have not ended on this machine, "
            f"such as {missing[0]}; train or copy them here, {hint}"
        )
    if published and find_files(results, "*-cross-play.md") and not find_files(draft, "*-cross-play.md"):
        raise Stop(f"{results} is left as it is, since its cross-play has not been played here; run that step, {hint}")


@command
def main(argv: list[str]) -> int:
    if len(argv) != 2:
        raise Stop("give the draft directory and the results directory")
    draft, results = map(Path, argv)
    check_no_results_lost(draft, results)
    with file_errors(results):
        new = find_files(draft, "*")
        outdated = find_files(results, *REPORT_PATTERNS) - new
        for name in new:
            (results / name).parent.mkdir(parents=True, exist_ok=True)
        for name in new:  # renames need no disk space, so a full disk cannot interrupt this loop
            (draft / name).replace(results / name)
        for name in outdated:
            (results / name).unlink()
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
