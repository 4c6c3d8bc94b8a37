"""The data model of a study: runs, grouped into settings, grouped by environment."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from decentralised_ppo.analysis.metrics import REWARD_KINDS, ConvergenceCurve, Metrics
from decentralised_ppo.analysis.run_metadata import RunMetadata
from decentralised_ppo.analysis.setting_names import (
    format_ablation_suffix,
    format_settings,
    make_key,
    make_setting_sort_key,
    make_suffixes,
)
from decentralised_ppo.analysis.sides import Sides
from decentralised_ppo.analysis.statistics import estimate_mean
from decentralised_ppo.common.intervals import Estimate
from decentralised_ppo.storage import method_labels


def group_by[Item, Key: Hashable](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def split_into_chunks[Item](items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


@dataclass(eq=False)
class RunRecord:
    config: RunMetadata
    # "finished" if the run reached its group's training length, and only then does it count as a seed.
    # Otherwise the config's status, or "copy", "empty" or "damaged".
    status: str = "finished"
    note: str = ""
    metrics: Metrics = field(default_factory=Metrics)


@dataclass(eq=False)
class Setting:
    """The runs with equal code and equal settings, except for the seed."""

    runs: list[RunRecord]
    suffix: str = ""
    custom_name: str | None = None  # from --labels
    is_reference: bool = False  # whether other settings may be compared with it
    base: Setting | None = None  # the reference that it is compared with
    no_base_reason: str = ""
    convergence: ConvergenceCurve | None = None

    def __post_init__(self) -> None:
        self.script_version, self.settings = self.runs[0].config.script_version, self.runs[0].config.settings
        self.script = self.script_version.script
        self.families = method_labels.list_method_names(self.settings)
        self.family = self.families[-1]  # which determines its colour
        self.family_names = self.families  # as --labels renames them
        self.agent_labels = method_labels.list_agent_labels(self.settings)
        self.ablation = method_labels.format_ablation(self.settings)
        self.mixed = len(set(self.agent_labels)) > 1
        self.has_pool = bool(self.settings.get("partners"))
        self.is_base = set(self.settings.get("regulariser") or []) == {"base"} and not self.has_pool

    @property
    def name(self) -> str:
        return self.custom_name or method_labels.join_agent_labels(self.agent_labels) + self.variant

    @property
    def variant(self) -> str:
        """The part of the name that follows the methods: the ablation, the pool and the conditions."""
        return format_ablation_suffix(self.settings) + self.suffix

    @property
    def method(self) -> str:
        """The name without parameters, ablations or conditions."""
        return method_labels.join_agent_labels(self.family_names) + " with partners" * self.has_pool

    @property
    def is_root_reference(self) -> bool:
        """Whether it is a reference without a base. An edited script's base has one if the study has a stock base."""
        return self.is_reference and self.base is None

    @property
    def time_to_90(self) -> float | None:
        reference = self.base or self
        if not (self.convergence and reference.is_reference and reference.convergence):
            return None
        return self.convergence.compute_time_to_target(reference.convergence.percentile_90)

    @property
    def finished_runs(self) -> list[RunRecord]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def seeds(self) -> list[Metrics]:
        return [run.metrics for run in self.finished_runs]

    def count_runs(self, *statuses: str) -> int:
        return sum(run.status in statuses for run in self.runs)

    def get_sample(self, metric: str) -> np.ndarray:
        """Return each seed's value of `metric`, or an empty array if any seed lacks it."""
        values = np.array([seed.values.get(metric, np.nan) for seed in self.seeds])
        return values if np.isfinite(values).all() else np.empty(0)

    def compute_mean(self, metric: str) -> float | None:
        return sample.mean() if len(sample := self.get_sample(metric)) else None

    def estimate_mean(self, metric: str) -> Estimate | None:
        return estimate_mean(self.get_sample(metric))

    def get_parameter(self, name: str) -> float | None:
        """Return the first agent's ξ or κ."""
        return (self.settings.get(name) or [None])[0]


def group_into_settings(runs: Iterable[RunRecord]) -> list[Setting]:
    """Group the `runs` of one environment, and sort and name the groups."""
    runs = sorted(runs, key=lambda run: run.config.seed)
    groups = group_by(runs, lambda run: (run.config.script_version, make_key(run.config.settings))).values()
    settings = sorted(map(Setting, groups), key=lambda setting: make_setting_sort_key(setting.script_version, setting.settings))
    for setting, suffix in zip(settings, make_suffixes([(setting.script_version, setting.settings) for setting in settings])):
        setting.suffix = suffix
    return settings


@dataclass(eq=False)
class EnvGroup:
    """The settings of one version of one environment, at one training length."""

    settings: list[Setting]
    up_to: int | None = None  # the timestep at which every run is truncated; None for complete runs
    version: str = ""  # the hash of the environment's source, if the study has several
    reference_name: str = "base"  # the report's name for what settings are compared with
    reference_agent_label: str = "Base"  # the reference's label in a round robin
    competitive: bool = False
    sides: Sides = field(default_factory=dict)
    metric: str = "return"  # by which settings are judged
    reward_kind: str = "return"  # or "score": what distances and the sides' results are sums of

    def __post_init__(self) -> None:
        config = self.settings[0].runs[0].config
        self.env_id, self.env_kwargs, self.agents = config.settings["env_id"], config.settings.get("env_kwargs"), config.agents
        details = format_settings((self.env_kwargs or {}) | ({"source": self.version} if self.version else {}))
        self.title = self.env_id + (f" ({details})" if details else "")
        self.name = self.title + (f", first {self.up_to:,} timesteps" if self.up_to is not None else "")

    @property
    def finished_settings(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.seeds]

    @property
    def seeds(self) -> list[Metrics]:
        return [seed for setting in self.settings for seed in setting.seeds]

    @property
    def cooperative(self) -> bool:
        return not self.competitive and not self.sides

    @property
    def is_judged_by_reward(self) -> bool:
        """If not, it is unknown whether a higher value of `metric` is better."""
        return self.metric in REWARD_KINDS

    @property
    def metric_label(self) -> str:
        return f"team {self.metric}" if self.is_judged_by_reward else self.metric

    @property
    def info_names(self) -> list[str]:
        """The environment's own metrics that any seed logged."""
        return sorted({name for seed in self.seeds for name in seed.info_names})

    @property
    def outcomes(self) -> dict[str, str]:
        """The values by which settings are compared, with their display names."""
        if self.sides:
            return {f"final_{self.metric}_{side}": f"final {self.metric} of {side}" for side in self.sides}
        return {"late_distance": "distance"} if self.competitive else {f"final_{self.metric}": f"final {self.metric}"}

    def get_protocol(self, setting: Setting) -> tuple[object, ...]:
        """Return the training length of `setting`, and its reward clipping if returns are compared. These must be equal."""
        is_clipped = self.metric == "return" and bool(setting.settings.get("clip_rewards"))
        return self.up_to or setting.settings.get("total_timesteps"), setting.settings.get("timesteps"), is_clipped
