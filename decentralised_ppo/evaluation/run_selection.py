"""Find the runs to evaluate, and group them by environment."""

from collections.abc import Sequence
from pathlib import Path

from decentralised_ppo.errors import Stop, logger
from decentralised_ppo.policies.saved_run import NothingToPlayError, SavedRun, read_run
from decentralised_ppo.storage.run_config import read_config
from decentralised_ppo.storage.run_search import find_run_directories


def find_playable_runs(paths: Sequence[Path], snapshots: Sequence[int] | None = None) -> list[SavedRun]:
    """A run without saved agents is skipped with a warning, unless it is itself one of `paths`, which is an error."""
    for path in paths:
        if not path.is_dir():
            raise Stop(f"{path} is not a directory; give a run directory, or a directory of them")
    roots = ", ".join(map(str, paths))
    if not (run_directories := find_run_directories(paths)):
        raise Stop(f"no runs in {roots}: looked in every subdirectory for config.json with episodes.csv")
    runs, explicit_paths = [], {path.resolve() for path in paths}
    for run_directory in run_directories:
        try:
            runs += read_run(run_directory, read_config(run_directory), snapshots)
        except NothingToPlayError as error:
            if run_directory.resolve() in explicit_paths:
                raise
            logger.warning(f"warning: skipped: {error}")
    if not runs:
        raise Stop(f"no run to play in {roots}")
    return runs


def group_by_env(runs: Sequence[SavedRun], cross_play: bool) -> list[list[SavedRun]]:
    """With `cross_play`, raise `Stop` if there are several groups."""
    groups: list[list[SavedRun]] = []
    for run in runs:
        if group := next((group for group in groups if group[0].env_settings == run.env_settings), None):
            group.append(run)
        else:
            groups.append([run])
    if cross_play and len(groups) > 1:
        first, second = groups[0][0], groups[1][0]
        changes = [
            f"{key} is {value} and {second.env_settings[key]}"
            for key, value in first.env_settings.items()
            if value != second.env_settings[key]
        ]
        raise Stop(
            f"--cross-play needs one environment, but {first.run_directory} and {second.run_directory} "
            f"differ: {'; '.join(changes)}"
        )
    return groups
