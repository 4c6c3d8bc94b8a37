"""Rebuild a run's agents with a given script, and check them against their probes."""

import copy
import math
from collections.abc import Sequence
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from torch import nn

from decentralised_ppo.common.seeding import make_agent_generator
from decentralised_ppo.errors import Stop
from decentralised_ppo.games import Seat, Step
from decentralised_ppo.policies.actor_changes import restore_attributes
from decentralised_ppo.policies.agents import Agents, BaselineAgents, ScriptAgents
from decentralised_ppo.policies.identity import IncompatibleScriptError, get_identity, is_stock_identity
from decentralised_ppo.policies.probe import passes_probe, passes_team_probe
from decentralised_ppo.policies.saved_run import SavedRun
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.storage.migrations import migrate_keys


def _convert_flag(value: Any, default: Any) -> Any:
    """A value from config.json in the type of its flag's default. JSON has no tuple, infinity, path or enum."""
    if is_dataclass(default) and isinstance(value, dict):
        return _make_dataclass(type(default), value)
    if isinstance(default, Enum):
        return next((member for member in type(default) if value in (str(member), member.value)), value)
    if isinstance(default, (tuple, Path)) and value is not None:
        return type(default)(value)
    if isinstance(default, float) and value is None:
        return default if math.isinf(default) else math.inf
    return value


def _make_dataclass(args_type: Any, values: dict[str, Any]) -> Any:
    """An instance of `args_type`, from those of `values` that are its fields."""
    arguments = {}
    for flag in fields(args_type):
        if flag.init and flag.name in values:
            default = flag.default if flag.default_factory is MISSING else flag.default_factory()
            arguments[flag.name] = _convert_flag(values[flag.name], default)
    return args_type(**arguments)


def make_args(run: SavedRun, args_type: Any) -> Any:
    """Return the flags that trained `run`, for a CPU. A path such as `init_from` is an option, and its hash a setting."""
    overrides = {"cuda": False, "precision": "float32", "train_agents": run.settings["train_agents"] or ()}
    return _make_dataclass(args_type, run.settings | run.config["options"] | overrides)


def _restore_actor(actor: nn.Module, script: Any, args: Any, seat: Seat, saved: dict[str, Any]) -> nn.Module:
    probe = saved["probe"]
    try:
        missing, unexpected = actor.load_state_dict(migrate_keys(saved["actor"], actor.state_dict()), strict=False, assign=True)
    except RuntimeError as error:
        raise IncompatibleScriptError("its actor's weights have other shapes") from error
    if missing:
        raise IncompatibleScriptError(f"its actor needs {missing[0]}, which the run lacks")
    if unexpected and not probe:  # a probe can show that such weights, an auxiliary head's for example, have no part in acting
        raise IncompatibleScriptError(f"its actor has no {unexpected[0]}")
    if probe:
        restore_attributes(actor, probe)
        if not passes_probe(script.Player, actor, args, seat, probe):
            raise IncompatibleScriptError("it acts differently")
    return actor.requires_grad_(False)


def _build_baseline_agents(
    path: Path, run: SavedRun, saved: dict[str, Any], seats: Sequence[Seat], first: Step
) -> BaselineAgents:
    family, probe = load_script(path, ("Args", "Team")), saved["probe"]
    is_stock = is_stock_identity(get_identity(run, family.SOURCE))
    agents = BaselineAgents(family, make_args(run, family.Args), seats, is_stock, saved["networks"], probe or {})
    try:
        agents.make_players(first)
    except RuntimeError as error:
        raise IncompatibleScriptError("its networks have other weights") from error
    if probe and not passes_team_probe(family.Team, agents.args, agents.networks, probe):
        raise IncompatibleScriptError("it acts differently")
    return agents


class AgentBuilder:
    """Keeps a stock actor of each shape to copy, since drawing orthogonal weights costs more than a short match."""

    def __init__(self) -> None:
        self.templates: dict[tuple[Any, ...], nn.Module] = {}

    def build_agents(
        self, path: Path, run: SavedRun, saved: Sequence[dict[str, Any]], seats: Sequence[Seat], first: Step
    ) -> Agents:
        """The run's agents in the script at `path`. Raises `IncompatibleScriptError` unless they pass their probes."""
        try:
            if run.is_baseline:
                return _build_baseline_agents(path, run, saved[0], seats, first)
            script = load_script(path)
            if script.Args.pixels != run.pixels:
                raise IncompatibleScriptError(f"it takes {'images' if script.Args.pixels else 'vectors'}")
            args = make_args(run, script.Args)
            actors = [self.build_actor(script, args, run, seat, agent) for seat, agent in zip(seats, saved)]
        except IncompatibleScriptError, MemoryError:
            raise
        except Exception as error:  # a user's script may fail in any way
            raise IncompatibleScriptError(
                str(error) if isinstance(error, Stop) else f"{type(error).__name__}: {error}"
            ) from error
        has_changes = any((agent["probe"] or {}).get("changed_attributes") for agent in saved)
        return ScriptAgents(
            script, args, seats, is_stock_identity(get_identity(run, script.SOURCE)) and not has_changes, actors
        )

    def build_actor(self, script: Any, args: Any, run: SavedRun, seat: Seat, saved: dict[str, Any]) -> nn.Module:
        def make_actor() -> Any:
            return script.make_actor(args, seat, make_agent_generator(run.settings["seed"], seat.number))

        # An edited actor may hold more than its weights, such as its agent's index or a fixed random matrix.
        if not is_stock_identity(get_identity(run, script.SOURCE)):
            return _restore_actor(make_actor(), script, args, seat, saved)
        shapes = tuple((name, weight.shape) for name, weight in saved["actor"].items())
        key = (script, shapes, seat._replace(number=0, name=""))
        if key not in self.templates:
            self.templates[key] = make_actor()
        return _restore_actor(copy.deepcopy(self.templates[key]), script, args, seat, saved)
