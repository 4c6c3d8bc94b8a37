"""Find the script that has a run's acting code, and load its agents with that, or refuse and name the fix."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from decentralised_ppo.errors import Stop, logger
from decentralised_ppo.games import Seat, Step
from decentralised_ppo.policies import identity
from decentralised_ppo.policies.agents import Agents
from decentralised_ppo.policies.builder import AgentBuilder
from decentralised_ppo.policies.identity import IncompatibleScriptError
from decentralised_ppo.policies.probe import Probe
from decentralised_ppo.policies.saved_run import SavedRun
from decentralised_ppo.storage.code_hash import is_stock


def _list_probed_spaces(run: SavedRun, probes: Sequence[Probe]) -> list[tuple[Any, ...]]:
    """Each agent's frame shape, frame type and logits shape, when the run was saved. A probe's frames are [T, N, ...]."""
    if run.is_baseline:
        return [(each.shape[2:], each.dtype, (count,)) for each, count in zip(probes[0]["frames"], probes[0]["num_actions"])]
    return [(probe["frames"].shape[2:], probe["frames"].dtype, probe["noise"].shape[2:]) for probe in probes]


def _make_changed_env_error(run: SavedRun) -> Stop:
    problem = f"the agents of {run.run_directory} do not fit {run.settings['env_id']}"
    if run.env_overrides:
        return Stop(f"{problem} with these --env-kwargs; choose values that keep its agents, observations and actions")
    return Stop(f"{problem}, which must have changed since they trained")


def _check_reproducible(run: SavedRun, probes: Sequence[Probe]) -> None:
    """Raises `Stop` if the agents were changed in a way that their script's acting code does not show."""
    changes = [probe["unreproducible"] for probe in probes if probe.get("unreproducible")]
    is_stock_run = all(map(identity.is_stock_identity, identity.list_run_identities(run)))
    if is_stock_run and not all(probe.get("stock_classes", True) for probe in probes):
        changes.append("a method of its actor or player was changed")
    if changes:
        location = "Team.make_policy" if run.is_baseline else "make_actor, the network's __init__ or Player"
        raise Stop(
            f"{run.file} cannot be played as it trained: {changes[0]}, outside the code that evaluation runs. Make that change "
            f"in {location} of {run.config['script_name']}, and resume or repeat the run"
        )


def _check_stock_file(run: SavedRun, probes: Sequence[Probe], doubt: str | None) -> None:
    """The user did not name the stock script, so it plays only a run that is certain to act as it does."""
    if doubt:
        raise IncompatibleScriptError(doubt)
    if names := [name for probe in probes for name in probe.get("changed_attributes", [])]:
        raise IncompatibleScriptError(f"the run changed {names[0]}")
    if run.is_baseline and not probes and not identity.is_stock_file_unedited(run):  # nothing else checks the shared modules
        raise IncompatibleScriptError("it has been edited since")


class Loader:
    """Loads runs' agents. `scripts` are the user's own, and `trust` allows the files in a run directory to be executed."""

    script_flag, trust_option = "--script", "--trust-scripts"

    def __init__(self, scripts: Sequence[Path] = (), trust: bool = False) -> None:
        self.named_scripts, self.trust, self.builder = list(dict.fromkeys(scripts)), trust, AgentBuilder()
        for path in self.named_scripts:
            if not path.is_file():  # an error even if no run needs it
                raise Stop(f"{self.format_script_option(str(path))} is not a file")
        self.paths_by_source: dict[bytes, Path] = {}  # the runs of a study each hold the same script, which is executed once
        self.warned: set[tuple[Path, Path]] = set()

    def format_script_option(self, path: str) -> str:
        return f"{self.script_flag} {shlex.quote(path)}"

    def load_agents(self, run: SavedRun, seats: Sequence[Seat], first: Step) -> Agents:
        """Return the run's agents, for an environment that has `seats` and begins with a step like `first`."""
        saved = run.read_agents()
        probes = [agent["probe"] for agent in saved if agent["probe"]]
        if run.config["agents"] != [seat.name for seat in seats] or len(saved) != (1 if run.is_baseline else len(seats)):
            raise _make_changed_env_error(run)
        spaces = [(seat.frame_shape, seat.frame_dtype, seat.logits_shape) for seat in seats]
        if len(probes) == len(saved) and _list_probed_spaces(run, probes) != spaces:
            raise _make_changed_env_error(run)
        _check_reproducible(run, probes)
        with torch.random.fork_rng([]):  # making a network draws numbers, and the global stream may be a user's
            return self.select_agents(
                run, probes, partial(self.builder.build_agents, run=run, saved=saved, seats=seats, first=first)
            )

    def list_candidates(self, run: SavedRun) -> Iterator[tuple[Path, bool]]:
        """Each script that may be executed, the likeliest first, and whether the user named or trusted it."""
        if is_stock(run.config["code"]):
            yield run.stock_file, False
        yield from ((path, True) for path in self.named_scripts)
        if self.trust:
            for path in identity.list_stored_scripts(run):
                yield self.paths_by_source.setdefault(identity.read_source(path), path), True
        if not is_stock(run.config["code"]):
            yield run.stock_file, False

    def select_agents(self, run: SavedRun, probes: Sequence[Probe], build_agents: Callable[[Path], Agents]) -> Agents:
        """The agents in the first script that has the run's acting code, or else in the only one that may have it."""
        failures: dict[Path, str] = {}
        unverified: dict[str | None, tuple[Path, str, Agents]] = {}  # by identity
        for path, is_requested in self.list_candidates(run):
            try:
                doubt = identity.check_identity(run, path)
                if not is_requested:
                    _check_stock_file(run, probes, doubt)
            except IncompatibleScriptError as error:
                failures.setdefault(path, str(error))
                continue
            try:
                agents = build_agents(path)
            except IncompatibleScriptError as error:
                if not probes and not is_requested:  # the code is right, so the weights are for other spaces
                    raise _make_changed_env_error(run) from error
                failures.setdefault(path, str(error))
                continue
            if doubt is None:
                return agents
            unverified.setdefault(identity.get_identity(run, identity.read_source(path)), (path, doubt, agents))
        if not unverified:
            raise Stop(self.describe_refusal(run, failures))
        (path, doubt, agents), *others = unverified.values()
        problem = f"the code of {run.run_directory} cannot be checked, since {doubt}"
        if others:
            option = self.format_script_option("PATH")
            raise Stop(f"{problem}, and its agents fit {path} and {others[0][0]}; name only one with {option}")
        if (run.run_directory, path) not in self.warned:
            self.warned.add((run.run_directory, path))
            logger.warning(f"warning: {problem}; it plays through {path}")
        return agents

    def describe_refusal(self, run: SavedRun, failures: dict[Path, str]) -> str:
        reasons = "; ".join(f"{path.name}: {reason}" for path, reason in failures.items())
        problem = f"{run.file} was trained by {run.config['script_name']}, and no script tried can play it ({reasons})"
        option = self.format_script_option("PATH")
        if identity.list_run_identities(run) == {None}:
            stock_option = self.format_script_option(str(run.stock_file))
            return (
                f"{problem}. Name a copy of today's script that has the same actor with {option}. "
                f"If the edit left the actor alone, give {stock_option}"
            )
        fix = f"name the script that trained it with {option}"
        if not self.trust and identity.list_stored_scripts(run):
            fix += f", or, if you trust the script.py in its directory, execute that with {self.trust_option}"
        return f"{problem}; {fix}"
