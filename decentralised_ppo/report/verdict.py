"""The verdict: each environment's run counts and test results, as sentences."""

from collections import Counter
from operator import itemgetter

from decentralised_ppo.analysis.comparisons import Comparison
from decentralised_ppo.analysis.groups import EnvGroup, Setting, group_by
from decentralised_ppo.analysis.round_robin import find_round_robins
from decentralised_ppo.analysis.setting_names import find_varying_keys
from decentralised_ppo.analysis.statistics import SIGNIFICANCE_LEVEL
from decentralised_ppo.report.markup import format_count, format_estimate, format_number, format_p_value

BETTER, WORSE, SHIFTED = "Better than base", "Worse than base", "The first agent's lead differs from base's"
HIGHER, LOWER = "Higher {subject} than with base", "Lower {subject} than with base"
NOT_SIGNIFICANT = "Cannot be told apart from base (which does not show that they are equal)"
UNTESTED = "Not tested"
FINDINGS = BETTER, WORSE, HIGHER, LOWER, SHIFTED, NOT_SIGNIFICANT, UNTESTED
EXCLUDED_STATUSES = {
    "failed": ["failed"],
    "unfinished": ["running", "interrupted"],
    "stopped earlier": ["stopped"],
    "repeating another run": ["copy"],
    "without episodes": ["empty"],
    "damaged": ["damaged"],
}


def get_finding(comparison: Comparison) -> str:
    if comparison.p_holm is None or comparison.difference is None:
        return UNTESTED
    if comparison.p_holm >= SIGNIFICANCE_LEVEL:
        return NOT_SIGNIFICANT
    is_higher = comparison.difference.mean > 0
    if comparison.subject:
        return HIGHER if is_higher else LOWER
    return SHIFTED if not comparison.higher_is_better else BETTER if is_higher else WORSE


def format_finding(env: EnvGroup, comparison: Comparison) -> str:
    finding = get_finding(comparison).replace("base", "{reference}")
    prefix = f"For {comparison.side}: " if comparison.side else ""
    return prefix + finding.format(reference=env.reference_name, subject=comparison.subject)


def group_by_finding(env: EnvGroup, sentences: list[tuple[Comparison, str]]) -> dict[str, list[str]]:
    sides = ["", *env.sides]
    sentences = sorted(sentences, key=lambda pair: (sides.index(pair[0].side), FINDINGS.index(get_finding(pair[0]))))
    groups = group_by(sentences, lambda pair: format_finding(env, pair[0]))
    return {heading: [sentence for _, sentence in group] for heading, group in groups.items()}


def _describe_excluded_runs(settings: list[Setting]) -> list[str]:
    totals = {text: sum(setting.count_runs(*statuses) for setting in settings) for text, statuses in EXCLUDED_STATUSES.items()}
    counts = ", ".join(f"{total} {text}" for text, total in totals.items() if total)
    return [f"not counted: {counts}"] if counts else []


def _describe_settings(env: EnvGroup, settings: list[Setting], side: str = "") -> list[str]:
    parts = []
    # A mixed match in one agent order has a distance, but that would be misread as the method's effect.
    if len(settings) == 1 and not (env.competitive and settings[0].mixed) and settings[0].seeds:
        metrics = [f"final_{env.metric}_{side}"] if side else env.outcomes
        titles = {metric: env.outcomes[metric] for metric in metrics}
        if env.competitive and settings[0].has_pool:  # its agents play in both orders, so its distance means nothing
            titles = {"final_info_learner_score": "the learner's final score"}
        parts += [f"{title} {format_estimate(settings[0].estimate_mean(metric))}" for metric, title in titles.items()]
        if env.metric != "entropy" and (entropy := settings[0].compute_mean("final_entropy")) is not None:
            parts.append(f"entropy {format_number(entropy)}")
    elif len(settings) == 2:  # the method as the first agent, then as the second
        first, second = (setting.compute_mean(f"final_entropy_{agent}") for setting, agent in zip(settings, env.agents))
        if first is not None and second is not None:
            parts.append(f"own entropy {format_number((first + second) / 2)}")
    if settings:
        parts.append(" + ".join(format_count(len(setting.seeds), "seed") for setting in settings))
    return parts + _describe_excluded_runs(settings)


def _describe_runtime_differences(env: EnvGroup) -> list[str]:
    """Return a sentence for the precision, and for each environment package, that varies among the seeds."""
    seeds = [(setting, run.config.runtime) for setting in env.settings for run in setting.finished_runs]
    sentences = []
    for name in find_varying_keys([runtime for _, runtime in seeds]):
        parts, values = [], [(setting, runtime.get(name, "unrecorded")) for setting, runtime in seeds]
        for value, group in group_by(values, itemgetter(1)).items():
            counts = Counter(setting.name for setting, _ in group)
            breakdown = ", ".join(f"{count} of {setting}" for setting, count in counts.items())
            parts.append(f"{value} in {format_count(len(group), 'run')} ({breakdown if len(counts) <= 4 else 'see runs.csv'})")
        sentences.append(f"{name}: {'; '.join(parts)}")
    return sentences


def describe_test(env: EnvGroup, comparison: Comparison) -> list[str]:
    parts = [f"difference {format_estimate(comparison.difference)}"] if comparison.difference else []
    base = comparison.settings[0].base if len(comparison.settings) == 1 else None
    if parts and base and sum(setting.is_reference for setting in env.settings) > 1:
        parts[0] += f" from {base.name}"
    parts.append(comparison.untested_reason if comparison.p_holm is None else f"p = {format_p_value(comparison.p_holm)}")
    return parts


def _describe_comparison(env: EnvGroup, comparison: Comparison) -> str:
    parts = describe_test(env, comparison) + _describe_settings(env, comparison.settings, comparison.side)
    return f"{comparison.name}: {'; '.join(parts)}"


def make_verdict(env: EnvGroup, comparisons: list[Comparison]) -> dict[str, list[str]]:
    """Return the sentences by heading."""
    runs = f"{len(env.seeds)} {'got that far' if env.up_to else 'finished'}, in {format_count(len(env.settings), 'setting')}"
    verdict = {"Runs": ["; ".join([runs, *_describe_excluded_runs(env.settings)])]}
    verdict["Pooled and compared, though they differ in"] = _describe_runtime_differences(env)
    verdict["Base" if env.reference_name == "base" else "Reference"] = [
        f"{setting.name}: {'; '.join(_describe_settings(env, [setting]))}"
        for setting in env.settings
        if setting.is_root_reference
    ]
    verdict["The agent order"] = [
        f"Over both orders of every pair, the first agent's {env.metric} minus the second's is {format_estimate(effect)}"
        + round_robin.suffix
        for round_robin in find_round_robins(env)
        if (effect := round_robin.estimate_order_effect())
    ]
    verdict |= group_by_finding(env, [(comparison, _describe_comparison(env, comparison)) for comparison in comparisons])
    return {heading: sentences for heading, sentences in verdict.items() if sentences}
