"""Read an evaluation file, and pool its self-play and cross-play matches by setting."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from decentralised_ppo.analysis import sides
from decentralised_ppo.analysis.csv_logs import INFO_PREFIX
from decentralised_ppo.analysis.groups import Setting, group_by
from decentralised_ppo.analysis.metrics import REWARD_KINDS, choose_reward_kind
from decentralised_ppo.analysis.players import SELF_PLAY, PlayerRecord, classify_relation, group_players, parse_player
from decentralised_ppo.analysis.setting_names import format_settings, make_key
from decentralised_ppo.common.intervals import Estimate, compute_mean_interval
from decentralised_ppo.storage.run_config import get_typed_value, read_json, wrap_parse_errors


class Match(NamedTuple):
    players: tuple[PlayerRecord, ...]  # per agent
    values: dict[str, float]  # each metric's mean over episodes
    counts: Counter[str]  # of `episodes`, of `distinct` episodes and, with two agents, of `wins_0` and `wins_1`
    scores: list[float]  # per agent
    relation: str  # from `classify_relation`


class LineupResult(NamedTuple):
    """The pooled matches in which each agent has the same setting."""

    settings: tuple[Setting, ...]  # per agent
    relation: str
    values: pd.DataFrame  # [combinations of runs, metrics]
    counts: Counter[str]

    @property
    def methods(self) -> list[str]:
        return [setting.name for setting in self.settings]

    def estimate_mean(self, metric: str) -> Estimate | None:
        """Only self-play has an interval, since other matches share runs."""
        if metric not in self.values:
            return None
        sample = self.values[metric].dropna()
        return compute_mean_interval(sample) if self.relation == SELF_PLAY else Estimate(sample.mean())


@dataclass
class CrossPlay:
    path: Path
    env_id: str
    title: str  # the environment, with its arguments
    env_key: str  # equal for files whose results are comparable, given equal action modes
    action_mode: str  # "sampled" or "greedy"
    matches: list[Match]
    excluded_players: list[PlayerRecord]
    reward_kind: str
    requested_metric: str | None  # that of --metric, if the file has it
    competitive: bool
    sides: sides.Sides

    def __post_init__(self) -> None:
        self.setting_by_player = group_players(list_players(self.matches))
        self.settings = list(dict.fromkeys(self.setting_by_player.values()))
        self.lineups = pool_matches(self.matches, self.setting_by_player)
        self.kind = SELF_PLAY if all(lineup.relation == SELF_PLAY for lineup in self.lineups) else "cross-play"
        self.info_names = sorted({name for match in self.matches for name in match.values if name.startswith(INFO_PREFIX)})

    @property
    def methods(self) -> list[str]:
        return [setting.name for setting in self.settings]

    @property
    def outcomes(self) -> dict[str, str]:
        """The metrics by which methods are compared, with their display names."""
        kind = self.reward_kind
        if self.requested_metric and self.requested_metric not in REWARD_KINDS:
            return {self.requested_metric: self.requested_metric}
        if self.sides:
            return {f"{kind}_{side}": f"{kind.capitalize()} of {side}" for side in self.sides}
        return {"distance": "First agent's lead"} if self.competitive else {kind: f"Team {kind}"}


def group_evaluations(evaluations: Sequence[CrossPlay]) -> list[list[CrossPlay]]:
    """Group the files that played the same environment with the same action mode."""
    return list(group_by(evaluations, lambda each: (each.env_key, each.action_mode, each.competitive, *each.outcomes)).values())


def list_players(matches: Sequence[Match]) -> list[PlayerRecord]:
    return list(dict.fromkeys(player for match in matches for player in match.players))


def pool_matches(matches: Sequence[Match], setting_by_player: dict[PlayerRecord, Setting]) -> list[LineupResult]:
    """Return self-play first. Repeated matches of the same runs are averaged."""
    lineups = []
    groups = group_by(matches, lambda match: (tuple(setting_by_player[player] for player in match.players), match.relation))
    for (settings, relation), group in groups.items():
        seeds = pd.MultiIndex.from_tuples([tuple(player.seed for player in match.players) for match in group])
        values = pd.DataFrame([match.values for match in group], seeds)
        means = values.groupby(level=list(range(len(settings)))).mean()
        counts = Counter({name: sum(match.counts[name] for match in group) for name in group[0].counts})
        lineups.append(LineupResult(settings, relation, means, counts))
    order = list(setting_by_player.values())
    return sorted(lineups, key=lambda lineup: (lineup.relation != SELF_PLAY, list(map(order.index, lineup.settings))))


def _parse_match(entry: dict[str, Any], players: list[PlayerRecord], agents: list[str], reward_kind: str) -> Match:
    if len(entry["seats"]) != len(agents) or not all(index in range(len(players)) for index in entry["seats"]):
        raise ValueError(f"`seats` is {entry['seats']}; expected the index of one of the {len(players)} players for each agent")
    by_agent = {kind: {agent: float(entry[f"{kind}s"][agent]["mean"]) for agent in agents} for kind in REWARD_KINDS}
    rewards = by_agent[reward_kind]
    values = {kind: float(entry[f"team_{kind}"]["mean"]) for kind in REWARD_KINDS} | {"length": float(entry["length"]["mean"])}
    values["distance"] = rewards[agents[0]] - rewards[agents[:2][-1]]
    for side, members in sides.get_candidate_sides(agents).items():
        values[f"{reward_kind}_{side}"] = sum(rewards[agent] for agent in members)
    values |= {INFO_PREFIX + key: float(estimate["mean"]) for key, estimate in entry["info"].items()}
    if not np.isfinite(list(values.values())).all():
        raise ValueError(f"a mean of the match whose `seats` is {entry['seats']} is not a finite number")
    counts = Counter({name: int(entry[name]) for name in ("episodes", "distinct")})
    counts.update({f"wins_{index}": int(entry["wins"][agent]) for index, agent in enumerate(agents) if "wins" in entry})
    lineup = tuple(players[index] for index in entry["seats"])
    return Match(lineup, values, counts, list(by_agent["score"].values()), classify_relation(lineup))


def read_crossplay(
    path: Path, competitive: Sequence[str] = (), sided: Sequence[str] = (), metric: str | None = None
) -> CrossPlay:
    """`competitive` and `sided` list the env ids that are classified so regardless of their returns."""
    with wrap_parse_errors(path):
        content = read_json(path)
        if content["kind"] != "evaluation":
            raise ValueError(f"kind is {content['kind']!r}, not 'evaluation'")
        agents, env_id = get_typed_value(content, "agents", list), get_typed_value(content, "env_id", str)
        players = [parse_player(entry, agents) for entry in get_typed_value(content, "players", list)]
        reward_kind = choose_reward_kind(metric, (player.settings for player in players))
        matches = [_parse_match(entry, players, agents, reward_kind) for entry in get_typed_value(content, "matches", list)]
        if not matches:
            raise ValueError("holds no matches")
        # Unfinished runs are excluded, unless no trained player would remain. Their names then mark them as unfinished.
        excluded = []
        finished_matches = [match for match in matches if not any(player.is_unfinished for player in match.players)]
        if any(player.is_trained for player in list_players(finished_matches)):
            matches, excluded = finished_matches, [player for player in players if player.is_unfinished]
        zero_sum = sides.is_zero_sum([match.values for match in matches], reward_kind)
        is_competitive, env_sides = sides.classify_env(env_id, agents, competitive, sided, zero_sum)
        arguments = f" ({format_settings(content['env_kwargs'])})" if content["env_kwargs"] else ""
        conditions = [content[name] for name in ("game_hash", "env_kwargs", "random_steps", "clip_rewards")]
        return CrossPlay(
            path=path,
            env_id=env_id,
            title=env_id + arguments + ", as a variant" * bool(content["env_overrides"]),
            env_key=make_key(env_id, conditions, players[0].settings.get("frame_skip")),
            action_mode=str(content["actions"]),
            matches=matches,
            excluded_players=excluded,
            reward_kind=reward_kind,
            requested_metric=metric if any(metric in match.values for match in matches) else None,
            competitive=is_competitive,
            sides=env_sides,
        )
