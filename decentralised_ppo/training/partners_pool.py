"""The pool that --partners names: finding its members, checking them against the run, and naming it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from decentralised_ppo.errors import Stop
from decentralised_ppo.policies.pool import Pool, can_complete_team, describe_member, get_member_key, list_learner_groups
from decentralised_ppo.policies.saved_run import ENV_SETTINGS, SavedRun, compute_json_hash, read_run
from decentralised_ppo.policies.script_loading import STOCK_SCRIPTS
from decentralised_ppo.storage.run_config import RunConfig, read_config
from decentralised_ppo.storage.run_directory import list_snapshot_files
from decentralised_ppo.storage.run_search import find_run_directories

MAX_POOL_SIZE = 1000


def _read_checkpoint(run_directory: Path) -> list[SavedRun]:
    config = read_config(run_directory)
    if config["status"] not in ("finished", "stopped"):
        raise Stop(f"{run_directory} is {config['status']}, so its weights may still change; finish it, or leave it out")
    return read_run(run_directory, config)


def _find_runs(path: Path, excluded_directory: Path | None) -> Iterator[SavedRun]:
    """Yield the agents in one checkpoint or snapshot, or in all of those under a directory other than `excluded_directory`."""
    if path.is_file() and path.name == "checkpoint.pt":
        yield from _read_checkpoint(path.parent)
    elif path.is_file() and path.parent.name == "snapshots" and path.stem.isdecimal():
        yield from read_run(path.parent.parent, read_config(path.parent.parent), [int(path.stem)])
    elif path.is_dir() and (
        directories := [each for each in find_run_directories([path]) if each.resolve() != excluded_directory]
    ):
        for run_directory in directories:
            yield from _read_checkpoint(run_directory)
            if list_snapshot_files(run_directory):
                yield from read_run(run_directory, read_config(run_directory), snapshots=[])
    else:
        raise Stop(f"{path} holds no run; give run directories, a directory of them, or their checkpoint and snapshot files")


def _read_runs(args: Any) -> list[SavedRun]:
    """Return the distinct agents in `args.partners`, in an order that does not depend on their paths."""
    excluded_directory = Path(args.run_dir).expanduser().resolve() if args.run_dir else None
    expected = {name: getattr(args, name) for name in (*ENV_SETTINGS, "script") if name != "clip_rewards"}
    runs: dict[tuple[str, int, str], SavedRun] = {}
    for path in args.partners:
        for run in _find_runs(Path(path), excluded_directory):
            for name, value in expected.items():
                if (actual := run.env_settings[name]) != value:
                    raise Stop(f"{run.run_directory} has {name} {actual}, and this run has {value}; they must be the same")
            runs.setdefault(get_member_key(describe_member(run)), run)
            if len(runs) > MAX_POOL_SIZE:
                raise Stop(f"a pool may have {MAX_POOL_SIZE:,} checkpoints and snapshots, and this one has more; name fewer")
    return [runs[key] for key in sorted(runs)]


def _resolve_train_agents(args: Any, agents: list[str]) -> tuple[str, ...]:
    if len(agents) < 2:
        raise Stop(f"--partners needs an environment of two or more agents, and {args.env_id} has one")
    if unknown := [name for name in args.train_agents if name not in agents]:
        raise Stop(f"--train-agents {unknown[0]!r} is not an agent of {args.env_id}; choose from {', '.join(agents)}")
    train_agents = tuple(agent for agent in agents if agent in (args.train_agents or agents))
    if args.num_envs < len(list_learner_groups(train_agents, agents)):
        raise Stop(f"--partners trains each agent in separate environments, so --num-envs must be at least {len(agents)}")
    return train_agents


def _select_usable_runs(runs: Sequence[SavedRun], train_agents: Sequence[str], agents: list[str]) -> list[SavedRun]:
    """A run that itself trained only some agents is a partner only where those suffice."""
    usable: set[SavedRun] = set()
    for learners in list_learner_groups(train_agents, agents):
        if not (partners := {run for run in runs if can_complete_team(run.trained_agents, learners, agents)}):
            others = ", ".join(agent for agent in agents if agent not in learners)
            raise Stop(f"no run in --partners trained {others}; add one that did, or change --train-agents")
        usable |= partners
    return [run for run in runs if run in usable]


def resolve_partners(args: Any, saved_config: RunConfig | None) -> None:
    """Validate the flags of frozen partners in `args`, and fill in `train_agents` and `partner_pool`."""
    if not args.partners:
        if given := [name for name in ("train_agents", "partner_scripts", "trust_scripts") if getattr(args, name)]:
            raise Stop(
                f"--{given[0].replace('_', '-')} needs --partners, the runs whose frozen agents take the other positions"
            )
        return
    if args.script not in STOCK_SCRIPTS:
        raise Stop(
            "--partners is for the PPO scripts, since a baseline trains its agents as one team; use ppo_decentralised_ram.py"
        )
    # If each seed has its own pool, the name omits the members' seeds, so that reports group those runs as one method.
    is_per_seed = any("{seed}" in path for path in args.partners)
    args.partners = tuple(os.path.expanduser(path.replace("{seed}", str(args.seed))) for path in args.partners)
    try:
        runs = _read_runs(args)
    except Stop as stop:
        raise Stop(f"--partners: {stop}") from stop
    agents = runs[0].config["agents"]
    args.train_agents = _resolve_train_agents(args, agents)
    runs = _select_usable_runs(runs, args.train_agents, agents)
    origins = sorted((run.compute_settings_hash(omitted=["seed"] * is_per_seed), run.timesteps) for run in runs)
    pool = Pool(name=f"pool{len(runs)}-{compute_json_hash(origins)[:8]}", members=list(map(describe_member, runs)))
    if saved_pool := saved_config and saved_config.get("partners"):
        expected, actual = (set(map(get_member_key, each["members"])) for each in (saved_pool, pool))
        if actual != expected:
            raise Stop(
                f"--partners is not the pool that {args.run_dir} trained with: {len(expected - actual)} of its {len(expected)} "
                f"members are missing or have other weights, and {len(actual - expected)} are new; "
                "give that pool, or another --run-dir"
            )
        pool["name"] = saved_pool["name"]
    args.partner_pool = pool
