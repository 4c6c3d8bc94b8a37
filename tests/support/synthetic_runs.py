"""Run directories and evaluation files with known contents, for the tests of the report."""

import json
from pathlib import Path

import numpy as np

from decentralised_ppo.analysis.inputs import find_inputs
from decentralised_ppo.analysis.study import StudyLoader

AGENTS = ("a", "b")
COPY = {"code": ["aaaaaaaaaaaa"], "script_name": "my_copy.py"}  # what an edited script records


def make_method_settings(*methods):
    """Return the settings for one (regulariser, xi, kappa) per agent, or one for both agents."""
    names, xi, kappa = zip(*(methods * 2 if len(methods) == 1 else methods))
    return {"regulariser": list(names), "xi": list(xi), "kappa": list(kappa)}


BASE, RECO, SHANNON = ("base", 0.0, None), ("reco", 0.1, 20.0), ("shannon", -0.2, None)


def write_run(
    root, returns, seed=1, seats=(BASE,), *, agents=AGENTS, lengths=10, updates=None, config=None, columns=None, **settings
):
    """`returns` has a row per episode and a column per agent; a 1-D array is the team's, split equally. Scores are double.

    `columns` adds columns to episodes.csv or replaces them. NaN is an empty cell.
    """
    root = Path(root)
    root.mkdir(parents=True, exist_ok=True)
    run_directory = root / f"run{len(list(root.iterdir())):03}"
    run_directory.mkdir()
    returns = np.asarray(returns, dtype=float)
    if returns.ndim == 1:
        returns = np.tile(returns[:, None] / len(agents), len(agents))
    lengths = np.broadcast_to(lengths, len(returns))
    steps = np.cumsum(lengths)
    header = ["step", "length", *(f"{kind}_{agent}" for kind in ("return", "score") for agent in agents)]
    table = dict(zip(header, np.column_stack([steps, lengths, returns, 2 * returns]).T))
    table |= {name: np.broadcast_to(values, len(steps)) for name, values in (columns or {}).items()}
    write_csv(path := run_directory / "episodes.csv", table, np.column_stack(list(table.values())))
    if columns:
        path.write_text(path.read_text().replace("nan", ""))
    if updates is not None:
        count = len(next(iter(updates.values())))
        update_steps = np.arange(1, count + 1) * steps[-1] // count
        write_csv(run_directory / "updates.csv", ["step", *updates], np.column_stack([update_steps, *updates.values()]))
    settings = (
        {"env_id": "game", "env_kwargs": {}, "seed": seed, "gamma": 0.99}
        | (make_method_settings(*seats) if seats else {})
        | settings
    )
    content = {"format": 1, "status": "finished", "error": None, "script": "ppo_decentralised_ram", "code": ["stock-1"]}
    (run_directory / "config.json").write_text(
        json.dumps(content | {"agents": list(agents), "settings": settings} | (config or {}))
    )
    return run_directory


def write_csv(path, header, rows):
    np.savetxt(path, rows, fmt="%.12g", delimiter=",", header=",".join(header), comments="", encoding="utf-8")


def write_seeds(root, final_returns, seats=(BASE,), **options):
    """Write a constant run per value, which is that seed's final and mean team return."""
    return [write_run(root, np.full(20, final), seed, seats, **options) for seed, final in enumerate(final_returns)]


def write_match(root, first, second, distances, **options):
    """Write a zero-sum run per value, which is that seed's distance."""
    for seed, distance in enumerate(distances):
        write_run(root, np.tile([distance / 2, -distance / 2], (20, 1)), seed, (first, second), **options)


def write_evaluation(path, players, matches, env_id="game", agents=AGENTS, actions="sampled", match_keys=None, **file_keys):
    """`players` holds (method, seed), optionally with a dict of further keys, or None for random play.

    `matches` maps a player index per agent to the agents' returns, and `match_keys` to further keys of the match.
    """

    def make_estimate(value):
        return {"mean": value, "low": None, "high": None}

    def make_player(index, entry):
        if entry is None:
            return {"label": "random", "run": None, "script": None, "settings": None}
        settings = {"env_id": env_id, "seed": entry[1]} | make_method_settings(entry[0])
        extra = dict(*entry[2:])
        settings |= {"env_kwargs": {}, "gamma": 0.99} | extra.pop("settings", {})
        record = {"label": f"player {index}", "run": f"runs/{index}", "script": "ppo_decentralised_ram", "settings": settings}
        return record | {"status": "finished", "timesteps": 100, "planned_timesteps": 100} | extra

    def make_match(lineup, returns):
        per_agent = dict(zip(agents, map(make_estimate, returns)))
        totals = {
            "length": make_estimate(10),
            "team_return": make_estimate(sum(returns)),
            "team_score": make_estimate(sum(returns)),
        }
        totals |= (match_keys or {}).get(lineup, {})
        return {"seats": lineup, "episodes": 8, "distinct": 7, "returns": per_agent, "scores": per_agent} | totals

    content = {"format": 1, "kind": "evaluation", "env_id": env_id, "agents": agents, "actions": actions}
    content |= {"random_steps": 0, "clip_rewards": False} | file_keys
    content |= {
        "players": [make_player(*item) for item in enumerate(players)],
        "matches": [make_match(*item) for item in matches.items()],
    }
    path.write_text(json.dumps(content))
    return path


def load_envs(root, every_length=False, **options):
    """Return the environment groups under `root`, and the warnings."""
    loader = StudyLoader(**options)
    return loader.load(find_inputs([root]).runs, every_length), loader.warnings


def load_env(root, **options):
    (env,), _ = load_envs(root, **options)
    return env
