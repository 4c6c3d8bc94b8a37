"""Load a study: group its runs by environment and setting, compute their metrics, and decide which runs count."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from decentralised_ppo.analysis import sides
from decentralised_ppo.analysis.csv_logs import Columns, read_episodes, read_updates
from decentralised_ppo.analysis.groups import EnvGroup, Setting, group_by, group_into_settings
from decentralised_ppo.analysis.metrics import (
    REWARD_KINDS,
    ConvergenceCurve,
    choose_reward_kind,
    compute_checksums,
    compute_metrics,
    sum_over_agents,
)
from decentralised_ppo.analysis.provenance import format_hashes, resolve_env_versions
from decentralised_ppo.analysis.references import assign_bases, mark_references
from decentralised_ppo.analysis.run_metadata import RunMetadata, read_run_metadata
from decentralised_ppo.analysis.setting_names import make_key
from decentralised_ppo.analysis.training_lengths import list_training_lengths, make_run_record, truncate_log
from decentralised_ppo.errors import Stop


def _group_by_env(configs: Sequence[RunMetadata], every_length: bool) -> Iterator[EnvGroup]:
    groups = group_by(configs, lambda config: make_key(*map(config.settings.get, ("env_id", "env_kwargs")), config.agents))
    for _, group in sorted(groups.items()):
        version_by_hashes = resolve_env_versions(config.env_hashes for config in group)
        versions = dict.fromkeys(version_by_hashes.values())
        for version in versions:
            members = [config for config in group if version_by_hashes[config.env_hashes] == version]
            version_label = format_hashes(version) if len(versions) > 1 or len(version) > 1 else ""
            for up_to in list_training_lengths(members)[: None if every_length else 1]:
                settings = group_into_settings(make_run_record(config, up_to) for config in members)
                if settings := [setting for setting in settings if setting.count_runs("stopped") < len(setting.runs)]:
                    yield EnvGroup(settings, up_to, version_label)


def _describe_missing_rows(episodes: Columns, updates: Columns, num_envs: int, up_to: int | None) -> str | None:
    """Return a warning if the episode lengths do not sum to the timesteps trained, allowing for incomplete episodes."""
    trained = up_to or max(table["step"][-1] for table in (episodes, updates) if table)
    logged = episodes["length"].sum()
    if 0 <= trained - logged <= 2 * num_envs * episodes["length"].max():
        return None
    return (
        f"its episodes add up to {logged:,.0f} timesteps, but the run trained for {trained:,.0f}. If rows were repeated, "
        "filtered out or cut off (spreadsheets keep about a million), its results are wrong."
    )


@dataclass
class StudyLoader:
    """Loads runs and collects warnings. The other fields are the flags of plot_results.py."""

    alpha: float | None = None
    competitive: Sequence[str] = ()
    skip_damaged: bool = False
    sided: Sequence[str] = ()
    reference: str | None = None
    metric: str | None = None
    warnings: list[str] = field(default_factory=list)

    def add_warning(self, warning: str) -> None:
        if warning not in self.warnings:  # a run is read once per training length
            self.warnings.append(warning)

    @contextmanager
    def handle_read_errors(self) -> Iterator[None]:
        """With `skip_damaged`, turn a `Stop` in the block into a warning."""
        try:
            yield
        except Stop as error:
            if not self.skip_damaged:
                raise Stop(f"{error} (--skip-damaged reports on the rest)") from error
            self.add_warning(f"Left out: {error}")

    def read_logs(self, config: RunMetadata, up_to: int | None) -> tuple[Columns, Columns] | None:
        with self.handle_read_errors():
            return truncate_log(read_episodes(config), up_to), truncate_log(read_updates(config), up_to)
        return None

    def load_setting(self, env: EnvGroup, setting: Setting) -> None:
        """Compute each run's metrics, with one run in memory at a time."""
        total, up_to, force_sides = None, env.up_to, sides.matches_env_id(env.env_id, self.sided)
        originals: dict[Hashable, Path] = {}
        # Of two runs with the same seed, the finished one counts.
        for run in sorted(setting.runs, key=lambda run: run.status != "finished"):
            config = run.config
            if (logs := self.read_logs(config, up_to)) is None:
                run.status, run.note = "damaged", "see the warnings"
                continue
            episodes, updates = logs
            # Two seeds can produce equal episodes in a simple environment, but only a duplicate has equal wall times.
            identities: dict[Hashable, str] = {config.seed: "seed"}
            if episodes and "seconds" in updates:
                identities[compute_checksums(episodes, updates)] = "data"
            if duplicates := [identity for identity in identities if identity in originals]:
                original = originals[duplicates[-1]]
                run.status, run.note = "copy", f"{config.status}, with the same {identities[duplicates[-1]]} as {original}"
                continue
            originals |= dict.fromkeys(identities, config.run_directory)
            if not episodes:
                if run.status == "finished":
                    run.status, run.note = "empty", "finished before any episode ended"
                continue
            with np.errstate(invalid="ignore"):  # a failed run may have logged infinities
                run.metrics = compute_metrics(episodes, updates, config.agents, self.alpha, force_sides, env.reward_kind)
            if run.status != "finished":
                continue
            if warning := _describe_missing_rows(episodes, updates, config.settings.get("num_envs") or 1, up_to):
                self.add_warning(f"{config.run_directory / 'episodes.csv'}: {warning}")
            if env.metric in REWARD_KINDS:
                series = sum_over_agents(episodes, env.metric, config.agents)
            else:
                series = episodes.get(env.metric, np.full(1, np.nan))
            total = series if total is None else total[: len(series)] + series[: len(total)]
        if total is not None and np.isfinite(total).all():
            setting.convergence = ConvergenceCurve(total / len(setting.seeds), self.alpha)

    def load_env(self, env: EnvGroup, metric: str | None) -> None:
        env.reward_kind = choose_reward_kind(metric, (setting.settings for setting in env.settings))
        env.metric = metric or env.reward_kind
        for setting in env.settings:
            self.load_setting(env, setting)
        if env.is_judged_by_reward:
            runs = [run for setting in env.settings for run in setting.runs if run.metrics.curves and run.status != "failed"]
            curves = [{name: y for (name, _), (_, y) in run.metrics.curves.items()} for run in runs]
            correlation = float(np.mean([run.metrics.side_correlation for run in runs] or [0]))
            env.competitive, env.sides = sides.classify_env(
                env.env_id, env.agents, self.competitive, self.sided, sides.is_zero_sum(curves, env.metric), correlation
            )
        elif not any(setting.estimate_mean(f"final_{metric}") for setting in env.settings):
            self.add_warning(f"{env.name} is judged by its {env.reward_kind}, since no setting has {metric} in every seed")
            self.load_env(env, None)

    def load(self, run_directories: Sequence[Path], every_length: bool = False) -> list[EnvGroup]:
        """Load each environment at its shortest training length, where every seed counts, or else at `every_length`."""
        configs = []
        for run_directory in run_directories:  # all configs first, so that an invalid one fails before any log is read
            with self.handle_read_errors():
                configs.append(read_run_metadata(run_directory))
        envs = list(_group_by_env(configs, every_length))
        mark_references(envs, self.reference)
        for env in envs:
            self.load_env(env, self.metric)
            assign_bases(env, self.reference)
        return envs
