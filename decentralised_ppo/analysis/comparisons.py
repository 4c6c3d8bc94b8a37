"""Estimate each setting's metrics, and test each setting against its base."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from decentralised_ppo.analysis import statistics
from decentralised_ppo.analysis.groups import EnvGroup, Setting
from decentralised_ppo.analysis.round_robin import find_round_robins
from decentralised_ppo.common.intervals import Estimate

Estimates = dict[str, Estimate | None]  # by metric; None where it does not apply
MEAN_METRICS = ["final_return", "final_score", "final_entropy", "mean_return", "mean_score"]
MEAN_METRICS += ["final_distance", "late_distance", "final_length"]
COOPERATIVE_METRICS = ("iqm_return", "final_improvement", "mean_improvement", "probability_of_improvement")


def compute_estimates(env: EnvGroup, setting: Setting) -> Estimates:
    """Return every metric of `setting` that is reported with an interval."""
    names = [*MEAN_METRICS, *env.outcomes, f"mean_{env.metric}", *(f"final_{name}" for name in env.info_names)]
    estimates = {name: setting.estimate_mean(name) for name in names} | dict.fromkeys(COOPERATIVE_METRICS)
    if env.cooperative and len(final := setting.get_sample(f"final_{env.metric}")):
        estimates["iqm_return"] = statistics.estimate_interquartile_mean(final)
        if (base := setting.base) and len(base_final := base.get_sample(f"final_{env.metric}")):
            estimates["probability_of_improvement"] = statistics.estimate_probability_of_improvement(final, base_final)
            for period in ("final", "mean"):
                samples = [each.get_sample(f"{period}_{env.metric}") for each in (setting, base)]
                estimates[f"{period}_improvement"] = (
                    statistics.estimate_improvement(*samples) if all(map(len, samples)) else None
                )
    return estimates


@dataclass
class Comparison:
    name: str
    settings: list[Setting]  # one, or both agent orders of a match against the reference
    difference: Estimate | None = None
    p: float | None = None
    p_holm: float | None = None
    untested_reason: str = "a test needs two finished seeds on each side"
    higher_is_better: bool = True
    side: str = ""  # whose return is tested, in an environment with sides
    subject: str = ""  # what is tested, if the verdict says that it is higher or lower, not that the setting is better


def adjust_p_values(comparisons: Iterable[Comparison]) -> None:
    """Set `p_holm`, with Holm's correction over `comparisons`."""
    tested = [(comparison, comparison.p) for comparison in comparisons if comparison.p is not None]
    for (comparison, _), adjusted in zip(tested, statistics.apply_holm_correction([p for _, p in tested])):
        comparison.p_holm = adjusted


def _compare_round_robin_methods(env: EnvGroup) -> Iterator[Comparison]:
    reference = env.reference_agent_label
    for round_robin in find_round_robins(env):
        for method in (method for method in round_robin.methods if method != reference):
            pairs = (method, reference), (reference, method)
            settings = [round_robin.pairings[pair] for pair in pairs if pair in round_robin.pairings]
            comparison = Comparison(f"{method}{round_robin.suffix} against {reference}", settings)
            if len(settings) == 2:  # the lead is half the difference of the two orders' distances
                samples = [setting.get_sample("late_distance") for setting in settings]
                comparison.difference, comparison.p = statistics.compute_contrast(samples, [0.5, -0.5])
            else:
                comparison.untested_reason = f"it has not finished against {env.reference_name} in both agent orders"
            yield comparison


def _compare_with_base(env: EnvGroup, setting: Setting, side: str, metric: str) -> Comparison:
    comparison = Comparison(setting.name, [setting], higher_is_better=not env.competitive, side=side)
    # The other side uses the same method, so a side's higher return need not mean a better policy.
    comparison.subject = env.metric if side or not env.is_judged_by_reward else ""
    if not setting.seeds:
        comparison.untested_reason = "no run has finished"
    elif env.competitive and setting.has_pool:
        comparison.untested_reason = "it is a best response; evaluate it for the exploitability"
    elif setting.base is None:
        comparison.untested_reason = setting.no_base_reason
    elif not all(map(len, samples := [setting.get_sample(metric), setting.base.get_sample(metric)])):
        comparison.untested_reason = f"a seed on one side has no {env.outcomes[metric]}"
    else:
        comparison.difference, comparison.p = statistics.compute_contrast(samples, [1, -1])
    return comparison


def compare_settings(env: EnvGroup) -> list[Comparison]:
    """Run Welch's test for each setting with a base, and for each side, with Holm's correction over all tests of `env`."""
    comparisons = list(_compare_round_robin_methods(env))
    for setting in env.settings:
        if not setting.is_root_reference and not (env.competitive and setting.mixed and len(env.agents) == 2):
            comparisons += [
                _compare_with_base(env, setting, side, metric) for side, metric in zip(env.sides or [""], env.outcomes)
            ]
    adjust_p_values(comparisons)
    return comparisons
