"""Compute a match's metrics, and format them for the terminal."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from decentralised_ppo.common.intervals import Estimate, compute_t_quantile
from decentralised_ppo.evaluation.lineups import format_lineup
from decentralised_ppo.evaluation.match_runner import Episode
from decentralised_ppo.storage.code_hash import is_stock

RANDOM_PLAYER = {"label": "Random", "run": None, "script": None, "settings": None}


def estimate_mean(values: np.ndarray, distinct_count: int) -> dict[str, Any]:
    """The mean weights duplicate episodes by their frequency, but the interval's sample size is `distinct_count`."""
    mean = float(values.mean())
    if distinct_count < 2:
        return Estimate(mean)._asdict()
    half_width = compute_t_quantile(distinct_count - 1) * float(values.std(ddof=1)) / distinct_count**0.5
    return Estimate(mean, mean - half_width, mean + half_width)._asdict()


def summarise_info(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Estimate each of the environment's own metrics, over the episodes that have a finite value for it."""
    estimates = {}
    for key in sorted({key for episode in episodes for key in episode.info}):
        if counted := [episode for episode in episodes if math.isfinite(episode.info.get(key, math.nan))]:
            values = np.array([episode.info[key] for episode in counted])
            estimates[key] = estimate_mean(values, len({episode.digest for episode in counted})) | {"episodes": len(counted)}
    return estimates


def summarise_episodes(episodes: Sequence[Episode], agents: Sequence[str]) -> dict[str, Any]:
    lengths, returns, scores, _, digests = zip(*episodes)
    distinct_count = len(set(digests))
    match = {"episodes": len(episodes), "distinct": distinct_count, "length": estimate_mean(np.array(lengths), distinct_count)}
    for kind, values in (("return", np.array(returns)), ("score", np.array(scores))):
        match[f"team_{kind}"] = estimate_mean(values.sum(1), distinct_count)
        match[f"{kind}s"] = {agent: estimate_mean(column, distinct_count) for agent, column in zip(agents, values.T)}
    if len(agents) == 2:
        lead = np.array(scores) @ [1, -1]
        match["wins"] = dict(zip(agents, (int((lead > 0).sum()), int((lead < 0).sum()))))
    return match | {"info": summarise_info(episodes)}


def is_competitive(match: dict[str, Any]) -> bool:
    """Whether two agents' mean scores have opposite signs, or are both 0 although some episodes were won."""
    if "wins" not in match:
        return False
    first, second = (estimate["mean"] for estimate in match["scores"].values())
    return bool(first * second < 0 or (first == second == 0 and any(match["wins"].values())))


def _format_estimate(estimate: dict[str, Any]) -> str:
    return f"{estimate['mean']:.2f}" + ("" if estimate["high"] is None else f" ± {estimate['high'] - estimate['mean']:.2f}")


def _format_info(match: dict[str, Any], key: str) -> str:
    if (estimate := match["info"].get(key)) is None:
        return "none"
    return _format_estimate(estimate) + (f" (n={estimate['episodes']})" if estimate["episodes"] < match["episodes"] else "")


def _format_player(player: dict[str, Any]) -> str:
    if player["run"] is None:
        return player["label"]
    statuses = {
        "running": "still running, or killed",
        "failed": f"failed ({player['error']})",
        "stopped": "stopped by --stop-at",
    }
    status = statuses.get(player["status"], player["status"])
    code = "" if is_stock(player["code"]) else f", from {player['script_name']} (code {player['code'][-1]})"
    saved = "snapshot" if player["snapshot"] else "saved"
    progress = f"{player['timesteps']:,} of {player['planned_timesteps']:,} timesteps"
    pool = f", trained with {player['settings']['partners']}" if player["training_partners"] else ""
    return f"{player['label']}{code}{pool}: {status}; {saved} at {progress}; {player['run']}"


def _format_table(title: str, columns: list[str], rows: list[list[Any]]) -> list[str]:
    return ["", title, pd.DataFrame(rows, columns=columns).to_string(index=False, col_space=17)]


def format_results(result: dict[str, Any]) -> str:
    """`result` is the content of an evaluation file."""
    matches, agents = result["matches"], result["agents"]
    random_start = f", the first {result['random_steps']} steps of each played at random" if result["random_steps"] else ""
    variant = f" with {json.dumps(result['env_overrides'])}" if result["env_overrides"] else ""
    title = (
        f"{result['env_id']}{variant}: {result['actions']} actions, {matches[0]['episodes']:,}-episode matches{random_start}"
    )
    lines = [title, "", *(f"player {index}  {_format_player(player)}" for index, player in enumerate(result["players"]))]
    titles = {"return": "Return (rewards clipped to ±1)", "score": "Score (raw rewards)"}
    if not result["clip_rewards"]:
        titles = {"score": "Return and score (this environment's rewards are not clipped)"}
    for kind, title in titles.items():
        rows = []
        for match in matches:
            estimates = [match["length"], match[f"team_{kind}"], *match[f"{kind}s"].values()]
            rows.append([format_lineup(match["seats"]), match["distinct"], *map(_format_estimate, estimates)])
        lines += _format_table(title, ["players", "distinct", "length", "team", *agents], rows)
    if any(map(is_competitive, matches)):
        rows = [[format_lineup(m["seats"]), *m["wins"].values(), m["episodes"] - sum(m["wins"].values())] for m in matches]
        lines += _format_table("Episodes won, by the higher score", ["players", *agents, "drawn"], rows)
    if keys := sorted({key for match in matches for key in match["info"]}):
        rows = [[format_lineup(m["seats"]), *(_format_info(m, key) for key in keys)] for m in matches]
        lines += _format_table("The environment's metrics, from each episode's last info", ["players", *keys], rows)
    lines += ["", "± is a 95% interval over episodes of these fixed agents, not over training seeds."]
    if any(match["distinct"] < match["episodes"] for match in matches):
        lines += ["Some episodes were repeats, which an interval counts once. --random-steps varies the starts."]
    return "\n".join(lines)
