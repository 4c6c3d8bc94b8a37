"""Compare methods over all the cooperative environments of a study."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from decentralised_ppo.analysis.aggregate_statistics import estimate_interquartile_mean, estimate_probability_of_improvement
from decentralised_ppo.analysis.groups import EnvGroup, Setting, group_by
from decentralised_ppo.analysis.provenance import ScriptVersion
from decentralised_ppo.analysis.setting_names import format_ablation_suffix
from decentralised_ppo.common.intervals import Estimate


@dataclass
class MethodResult:
    name: str
    settings: list[Setting]  # one per environment
    scores: list[np.ndarray]
    iqm: Estimate
    probability_of_improvement: Estimate | None = None  # over the reference


@dataclass
class AggregateResult:
    envs: list[EnvGroup]
    methods: list[MethodResult]
    reference_name: str | None


def _select_comparable_settings(env: EnvGroup) -> list[Setting]:
    """Return the settings with the reference's protocol, or else with the commonest protocol."""
    settings = [setting for setting in env.settings if setting.estimate_mean(f"final_{env.metric}")]
    groups = group_by(settings, env.get_protocol).values()
    return max(groups, key=lambda group: (any(setting.is_root_reference for setting in group), len(group)))


def _index_by_method(settings: list[Setting], versions: set[ScriptVersion]) -> dict[str, Setting]:
    """Hyperparameters are tuned per environment, so a key omits them unless `settings` has several of its method."""

    def format_method(setting: Setting) -> str:
        script_name = setting.script_version.format_name(versions)
        details = format_ablation_suffix(setting.settings) + (f" ({script_name})" if script_name else "")
        return setting.custom_name or setting.method + details

    names = list(map(format_method, settings))
    counts = Counter(names)
    return {name if counts[name] == 1 else setting.name: setting for name, setting in zip(names, settings)}


def _find_largest_block(methods: dict[EnvGroup, dict[str, Setting]]) -> tuple[list[str], list[EnvGroup]]:
    """Return two or more methods and two or more environments in which all finished, maximising the number of results."""
    shared = ([name for name in first if name in second] for first, second in combinations(methods.values(), 2))
    blocks = [(names, [env for env in methods if set(names) <= methods[env].keys()]) for names in shared if len(names) > 1]
    return max(blocks, key=lambda block: len(block[0]) * len(block[1]), default=([], []))


def _normalise_results(settings: Sequence[Setting], metric: str) -> list[np.ndarray]:
    """Min-max normalise the final `metric` of all `settings` together. If all are equal, every score is 0.5."""
    samples = [setting.get_sample(f"final_{metric}") for setting in settings]
    pooled = np.concatenate(samples)
    return [(sample - pooled.min()) / np.ptp(pooled) if np.ptp(pooled) else np.full(len(sample), 0.5) for sample in samples]


def compare_across_envs(envs: Sequence[EnvGroup]) -> AggregateResult | None:
    """Return None unless two methods have both finished in two environments."""
    candidates = [env for env in envs if env.cooperative and env.finished_settings]
    # An environment counts once: at the training length and version with the highest seed count.
    groups = group_by(candidates, lambda env: (env.env_id, str(env.env_kwargs))).values()
    selected = [max(reversed(group), key=lambda env: len(env.seeds)) for group in groups]
    versions = {setting.script_version for env in selected for setting in env.finished_settings}
    settings = {env: _index_by_method(_select_comparable_settings(env), versions) for env in selected}
    names, complete_envs = _find_largest_block(settings)
    if not names:
        return None
    scores_by_env = [_normalise_results([settings[env][name] for name in names], env.metric) for env in complete_envs]
    methods = [
        MethodResult(name, [settings[env][name] for env in complete_envs], list(scores), estimate_interquartile_mean(scores))
        for name, scores in zip(names, zip(*scores_by_env))
    ]
    references = [method for method in methods if all(setting.is_root_reference for setting in method.settings)]
    reference = references[0] if len(references) == 1 else None
    for method in methods:
        if reference and method is not reference:
            method.probability_of_improvement = estimate_probability_of_improvement(method.scores, reference.scores)
    return AggregateResult(complete_envs, methods, reference.name if reference else None)
