"""The players of an evaluation file, and their grouping into settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, permutations
from pathlib import Path
from typing import Any

from decentralised_ppo.analysis.groups import RunRecord, Setting, group_into_settings
from decentralised_ppo.analysis.provenance import ScriptVersion, format_hashes, resolve_env_versions
from decentralised_ppo.analysis.run_metadata import RunMetadata
from decentralised_ppo.analysis.setting_names import make_key
from decentralised_ppo.storage.code_hash import STOCK

SELF_PLAY, STRANGERS, TRAINING_PARTNERS, RELATED_RUNS = "self-play", "strangers", "training partners", "related runs"
EVALUATION_KEYS = ("env_source", "timesteps")  # what `group_players` adds to the settings


@dataclass(frozen=True, eq=False, kw_only=True)
class PlayerRecord(RunMetadata):
    """A run's checkpoint or snapshot, or the random policy."""

    label: str
    is_trained: bool = True
    timesteps: int = 0
    is_fully_trained: bool = True
    is_snapshot: bool = False
    identity: str | None = None
    training_partners: frozenset[str] = frozenset()  # the identities of the runs in its pool

    @property
    def weights_key(self) -> tuple:
        """The run, and the timestep of its weights unless they are the final ones."""
        return self.run_key, None if self.is_fully_trained else self.timesteps

    @property
    def is_unfinished(self) -> bool:
        """Whether its checkpoint is from an arbitrary timestep: not the last, a snapshot's, or that of --stop-at."""
        return not (self.is_fully_trained or self.is_snapshot or self.status == "stopped")


def classify_relation(players: Sequence[PlayerRecord]) -> str:
    """Players are strangers unless one trained with another, or two share a pool or are snapshots of one run."""
    distinct = list({player.weights_key: player for player in players}.values())
    if len(distinct) == 1 and distinct[0].is_trained:
        return SELF_PLAY
    if any(first.identity in second.training_partners for first, second in permutations(distinct, 2)):
        return TRAINING_PARTNERS
    pairs = combinations(distinct, 2)
    is_related = any(
        first.run_key == second.run_key or first.training_partners & second.training_partners for first, second in pairs
    )
    return RELATED_RUNS if is_related else STRANGERS


def make_training_key(setting: Setting) -> tuple:
    """Return a key that is equal for a setting of training runs and for the setting of their players."""
    return setting.script_version, make_key(
        {name: value for name, value in setting.settings.items() if name not in EVALUATION_KEYS}
    )


def parse_player(entry: dict[str, Any], agents: list[str]) -> PlayerRecord:
    label = str(entry["label"])
    if entry["settings"] is None:
        version = ScriptVersion("", (STOCK,), "")
        return PlayerRecord(Path(), "finished", version, agents, 0, {"algorithm": label}, label=label, is_trained=False)
    settings = dict(entry["settings"])
    return PlayerRecord(
        run_directory=Path(entry["run"]),
        status=str(entry["status"]),
        script_version=ScriptVersion.from_record(entry),
        agents=agents,
        seed=settings.pop("seed"),
        settings=settings,
        env_hashes=tuple(map(str, entry["game_hashes"])),
        label=label,
        timesteps=int(entry["timesteps"]),
        is_fully_trained=entry["timesteps"] == entry["planned_timesteps"],
        is_snapshot=bool(entry["snapshot"]),
        identity=entry["identity"],
        training_partners=frozenset(entry["training_partners"]),
    )


def group_players(players: Sequence[PlayerRecord], by_length: bool = True) -> dict[PlayerRecord, Setting]:
    """Return each player's setting, in the report's order. Players share one only if they differ in nothing but the seed.

    With `by_length` false, they may also differ in the timesteps trained.
    """
    env_versions = resolve_env_versions(player.env_hashes for player in players)
    player_by_run = {}
    for player in players:
        conditions: dict[str, Any] = {"env_source": format_hashes(env_versions[player.env_hashes])}
        conditions |= {"timesteps": "all" if player.is_fully_trained else player.timesteps} if by_length else {}
        player_by_run[RunRecord(replace(player, settings=player.settings | conditions))] = player
    settings = sorted(group_into_settings(player_by_run), key=lambda setting: not player_by_run[setting.runs[0]].is_trained)
    for setting in settings:
        setting.suffix += ", unfinished" * player_by_run[setting.runs[0]].is_unfinished
    return {player_by_run[run]: setting for setting in settings for run in setting.runs}
