"""Evaluation curves over timesteps, from the self-play of runs' snapshots."""

from collections.abc import Iterator, Sequence

import pandas as pd

from decentralised_ppo.analysis.crossplay import CrossPlay, list_players
from decentralised_ppo.analysis.groups import Setting, group_by
from decentralised_ppo.analysis.labels import Labels
from decentralised_ppo.analysis.players import SELF_PLAY, group_players


def tabulate_snapshots(evaluations: Sequence[CrossPlay], metric: str, labels: Labels) -> Iterator[tuple[Setting, pd.DataFrame]]:
    """Yield each setting that has snapshots, with `metric` [timesteps, seeds] at the timesteps that all its seeds share."""
    matches = [match for evaluation in evaluations for match in evaluation.matches if match.relation == SELF_PLAY]
    matches = [match for match in matches if metric in match.values and not match.players[0].is_unfinished]
    if not any(match.players[0].is_snapshot for match in matches):
        return
    setting_by_player = group_players(list_players(matches), by_length=False)
    labels.rename_settings(list(dict.fromkeys(setting_by_player.values())))
    for setting, players in group_by(setting_by_player, setting_by_player.__getitem__).items():
        seeds = {player.seed for player in players if player.is_snapshot}
        # A failed or running seed would truncate the curve of the others.
        seeds = seeds & {player.seed for player in players if player.has_complete_logs} or seeds
        rows = [
            (player.timesteps, player.seed, match.values[metric])
            for match in matches
            if (player := match.players[0]) in players
        ]
        table = pd.DataFrame(rows).pivot_table(index=0, columns=1, values=2)[sorted(seeds)].dropna()
        if not table.empty:
            yield setting, table
