"""The record of the frozen partners that a run trained with, which is `partners` in its config.json."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypedDict

from decentralised_ppo.errors import Stop
from decentralised_ppo.policies.saved_run import SavedRun, read_run
from decentralised_ppo.storage.method_labels import format_method_label
from decentralised_ppo.storage.run_config import read_config


class PoolMember(TypedDict):
    """A run's agents at its checkpoint or at one snapshot."""

    identity: str  # as `SavedRun.identity`
    timesteps: int
    weights: str  # as `SavedRun.weights_hash`
    agents: list[str]  # those that it trained
    label: str
    seed: int
    run: str  # the run directory, when the pool was last read
    file: str


class Pool(TypedDict):
    name: str  # the run's `partners` setting
    members: list[PoolMember]


def describe_member(run: SavedRun) -> PoolMember:
    return PoolMember(
        identity=run.identity,
        timesteps=run.timesteps,
        weights=run.weights_hash,
        agents=run.trained_agents,
        label=format_method_label(run.settings),
        seed=run.settings["seed"],
        run=str(run.run_directory.resolve()),
        file=str(run.snapshot or "checkpoint.pt"),
    )


def get_member_key(member: PoolMember) -> tuple[str, int, str]:
    """Equal for the same agents in any directory, as a checkpoint or as a snapshot."""
    return member["identity"], member["timesteps"], member["weights"]


def read_member(member: PoolMember, run_directory: Path) -> SavedRun:
    """Read `member` from `run_directory`. Raise `Stop` unless it has the recorded weights."""
    snapshots = None if member["file"] == "checkpoint.pt" else [member["timesteps"]]
    (run,) = read_run(run_directory, read_config(run_directory), snapshots)
    if run.weights_hash != member["weights"]:
        raise Stop(f"the weights in {run.file} have changed")
    return run


def list_learner_groups(train_agents: Sequence[str], agents: Sequence[str]) -> list[list[str]]:
    """Return each set of agents that learn in one episode. If all agents are trained, each learns alone among partners."""
    return [list(train_agents)] if len(train_agents) < len(agents) else [[agent] for agent in agents]


def can_complete_team(partner_agents: Collection[str], learners: Collection[str], agents: Sequence[str]) -> bool:
    """Whether a player that trained `partner_agents` can be all of `agents` other than `learners`."""
    return all(agent in learners or agent in partner_agents for agent in agents)
