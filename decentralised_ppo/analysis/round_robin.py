"""Round robins of methods that trained against each other, split into the effects of the method and of the agent order."""

from dataclasses import dataclass

import pandas as pd

from decentralised_ppo.analysis.groups import EnvGroup, Setting, group_by
from decentralised_ppo.analysis.setting_names import make_agent_sort_keys
from decentralised_ppo.analysis.statistics import estimate_mean
from decentralised_ppo.common.intervals import Estimate


@dataclass
class RoundRobin:
    suffix: str
    pairings: dict[tuple[str, str], Setting]  # by the labels of the first and the second agent
    agents: list[str]

    def __post_init__(self) -> None:
        sort_keys: dict[str, tuple] = {}
        for setting in self.pairings.values():
            sort_keys.update(zip(setting.agent_labels, make_agent_sort_keys(setting.settings)))
        self.methods = sorted(sort_keys, key=sort_keys.__getitem__)
        self.distances = self.tabulate_metric("late_distance")

    def tabulate_metric(self, metric: str) -> pd.DataFrame:
        """Return `metric` [seeds, pairings], with NaN where a seed did not finish."""
        columns = {
            pair: {run.config.seed: run.metrics.values.get(metric) for run in setting.finished_runs}
            for pair, setting in self.pairings.items()
        }
        return pd.DataFrame(columns, dtype=float)

    def aggregate_distances(self, statistic: str) -> pd.DataFrame:
        """Return the `mean` or `std` over seeds [first agent's method, second agent's method]."""
        return self.distances.agg(statistic).unstack().reindex(index=self.methods, columns=self.methods)

    def list_opponents(self, method: str) -> list[str]:
        """Return the other methods that `method` met in both orders."""
        return [second for first, second in self.pairings if first == method != second and (second, first) in self.pairings]

    def compute_standing(self, method: str) -> dict[str, pd.Series]:
        """Return the lead of `method` as the first agent, as the second and combined, and its entropy.

        Pairings share their seeds, so each value is a mean over opponents for one seed that finished against all of them.
        """
        as_first = [(method, opponent) for opponent in self.list_opponents(method)]
        orders = as_first, [pair[::-1] for pair in as_first]
        first, second = (self.distances[pairs].mean(axis=1, skipna=False) for pairs in orders)
        entropies = [self.tabulate_metric(f"final_entropy_{agent}")[pairs] for agent, pairs in zip(self.agents, orders)]
        entropy = pd.concat(entropies, axis=1).mean(axis=1, skipna=False)
        standing = {"first": first, "second": -second, "combined": (first - second) / 2, "entropy": entropy}
        return {name: sample.dropna() for name, sample in standing.items()}

    def estimate_order_effect(self) -> Estimate | None:
        """Estimate the first agent's lead over both orders of every pairing, in which the methods' effects cancel."""
        pairs = [pair for pair in self.pairings if pair[::-1] in self.pairings]
        return estimate_mean(self.distances[pairs].mean(axis=1, skipna=False).dropna())


def find_round_robins(env: EnvGroup) -> list[RoundRobin]:
    """Return one for each set of conditions under which different methods met in a two-player competitive environment."""
    settings = [setting for setting in env.finished_settings if env.competitive and len(setting.agent_labels) == 2]
    return [
        RoundRobin(suffix, {(setting.agent_labels[0], setting.agent_labels[1]): setting for setting in group}, env.agents)
        for suffix, group in group_by(settings, lambda setting: setting.variant).items()
        if any(setting.mixed for setting in group)
    ]
