"""Classify an environment as cooperative, as two-player competitive, or as having opposed sides."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

Sides = dict[str, list[str]]  # agent names by side
# Listed by name, because the penalty for a late serve means that Pong is not exactly zero-sum.
COMPETITIVE = ("pong", "boxing")
OPPONENT_ROLES = {"adversary", "eve"}  # MPE's names
ATARI_AGENT_PREFIXES = {"first", "second", "third", "fourth"}  # not roles: in Space Invaders they are one team
OPPOSED_CORRELATION = -0.3  # two roles are opposed if the correlation of their returns is below this


def matches_env_id(env_id: str, names: Sequence[str]) -> bool:
    """Whether `names` contains `env_id`, with or without its module or its `lee_` prefix."""
    return any(name in names for name in (env_id, env_id.rpartition(":")[2], env_id.removeprefix("lee_")))


def is_zero_sum(results: Sequence[Mapping[str, ArrayLike]], reward_kind: str) -> bool:
    """Whether the team's return or score is negligible relative to the individual ones in all `results`."""
    prefixes = "distance", f"{reward_kind}_"
    individual = [np.abs(y).max() for result in results for name, y in result.items() if name.startswith(prefixes)]
    return bool(max((np.abs(result[reward_kind]).max() for result in results), default=0) < 1e-5 * max(individual, default=0))


def group_by_role(agents: Sequence[str]) -> Sides:
    """A role is an agent's name without its index, so adversary_0 and adversary_1 share one."""
    roles: Sides = {}
    for agent in agents:
        roles.setdefault(re.sub(r"(?<=[^\W\d_])[ _-]?\d+$", "", agent), []).append(agent)
    return roles


def get_candidate_sides(agents: Sequence[str]) -> Sides:
    """Return the sides that `agents` form if they are opposed: one per role, or one per agent if all have the same role."""
    roles = group_by_role(agents)
    return roles if len(roles) > 1 else {agent: [agent] for agent in agents}


def may_have_sides(agents: Sequence[str]) -> bool:
    """Whether `classify_env` can detect sides without `force_sides`."""
    roles = set(group_by_role(agents))
    return len(agents) > 2 or (len(roles) > 1 and not roles <= ATARI_AGENT_PREFIXES)


def compute_min_correlation(returns: Sequence[np.ndarray]) -> float:
    """Return the lowest correlation between two sides' `returns`, differenced to remove the learning trend."""
    changes = [change for series in returns if (change := np.diff(series)).size > 1 and change.std() > 0]
    return float(np.corrcoef(changes).min()) if len(changes) > 1 else 0.0


def classify_env(
    env_id: str, agents: list[str], competitive: Sequence[str], sided: Sequence[str], zero_sum: bool, correlation: float = 0
) -> tuple[bool, Sides]:
    """Return whether the environment is two-player competitive, and its sides. The flags name `competitive` and `sided`."""
    if len(agents) < 2:
        return False, {}
    force_sides = matches_env_id(env_id, sided)
    if not force_sides and (matches_env_id(env_id, competitive) or (zero_sum and len(agents) == 2)):
        return True, {}
    roles = set(group_by_role(agents))
    anticorrelated = correlation < OPPOSED_CORRELATION and not roles <= ATARI_AGENT_PREFIXES
    has_opposed_roles = len(roles) > 1 and (bool(roles & OPPONENT_ROLES) or anticorrelated)
    return False, get_candidate_sides(agents) if force_sides or zero_sum or has_opposed_roles else {}
