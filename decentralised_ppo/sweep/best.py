"""Each method's best settings in an earlier study, by the report's metrics."""

import json
import math
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from decentralised_ppo.analysis.csv_logs import INFO_PREFIX
from decentralised_ppo.analysis.groups import EnvGroup, Setting
from decentralised_ppo.analysis.inputs import find_inputs
from decentralised_ppo.analysis.sides import COMPETITIVE
from decentralised_ppo.analysis.study import StudyLoader
from decentralised_ppo.errors import Stop, logger
from decentralised_ppo.games.registry import find_env
from decentralised_ppo.storage.code_hash import is_stock
from decentralised_ppo.storage.method_labels import METHOD_KEYS
from decentralised_ppo.storage.run_config import read_config
from decentralised_ppo.sweep.argv import format_flag
from decentralised_ppo.sweep.directory_names import Method
from decentralised_ppo.sweep.studies import ABLATED_SETTINGS, MethodConfig, format_method_arguments
from decentralised_ppo.sweep.trainer import Trainer

IDENTITY_KEYS = ("algorithm", "regulariser", "xi", "kappa", "seed")
UNRANKABLE_KEYS = ("total_timesteps", "init_from", "partners", "train_agents")  # runs that differ in these are not comparable


@dataclass
class Candidate:
    """One choice of a method's settings, and its result in each setting of the study that it took part in."""

    method: Method | None
    values: dict[str, Any]
    results: list[float] = field(default_factory=list)
    lengths: list[float] = field(default_factory=list)  # of its final episodes
    failed: bool = False


def list_method_names(setting: Setting) -> list[str]:
    """Return each agent's method. A baseline has one name."""
    return setting.settings.get("regulariser") or [setting.settings["algorithm"].lower()]


def get_other_settings(setting: Setting) -> dict[str, Any]:
    return {name: value for name, value in setting.settings.items() if name not in IDENTITY_KEYS}


def list_varied_settings(settings: Iterable[Setting]) -> list[str]:
    values = [get_other_settings(setting) for setting in settings]
    names = dict.fromkeys(name for each in values for name in each)
    return [name for name in names if len({json.dumps(each[name], sort_keys=True) for each in values if name in each}) > 1]


def load_env_results(directory: Path, env: str) -> EnvGroup:
    loader, env_id = StudyLoader(competitive=COMPETITIVE), find_env(env)[0]
    try:
        env_results = [each for each in loader.load(find_inputs([directory]).runs) if each.env_id == env_id]
    except Stop as error:
        raise Stop(f"--best-from: {error.__cause__ if isinstance(error.__cause__, Stop) else error}") from error
    for warning in loader.warnings:
        logger.warning(f"warning: {warning}")
    if not env_results:
        raise Stop(f"--best-from {directory} has no runs of {env_id}")
    if len(env_results) > 1:
        listed = "; ".join(each.name for each in env_results)
        advice = "give the subdirectory of one"
        raise Stop(f"--best-from {directory} mixes environments whose returns cannot be compared ({listed}); {advice}")
    return env_results[0]


class TuningStudy:
    """The study that --best-from names."""

    def __init__(self, directory: Path, env: str, criterion: str | None) -> None:
        self.directory, self.criterion, self.env_results = directory, criterion, load_env_results(directory, env)
        self.configs = {setting: read_config(setting.runs[0].config.run_directory) for setting in self.env_results.settings}
        self.seeds = {run.config.seed for setting in self.configs for run in setting.runs}
        self.logged_notes: set[str] = set()
        name, info_names = self.env_results.name, self.env_results.info_names
        self.info_name = criterion if criterion and criterion.startswith(INFO_PREFIX) else None
        if self.info_name and self.info_name not in info_names:
            raise Stop(f"--best-by {criterion} is not logged in {directory}, whose runs have {', '.join(info_names) or 'none'}")
        if not self.info_name and self.env_results.sides:
            raise Stop(f"--best-from cannot rank {name}, where one side's gain is the other's loss; choose from its report")
        if criterion and not self.info_name and not self.env_results.competitive:
            raise Stop(f"--best-by {criterion} is for competitive environments, and {name} is not one; leave it out")
        if unfinished := sum(setting.count_runs("running", "interrupted") for setting in self.configs):
            logger.warning(f"warning: {directory} has {unfinished} unfinished runs, so its best settings may still change")

    def get_regularisers(self) -> set[str]:
        return {name for setting in self.configs for name in setting.settings.get("regulariser") or []}

    def list_baselines(self) -> list[str]:
        return [list_method_names(setting)[0] for setting in self.configs if "regulariser" not in setting.settings]

    def list_comparable_settings(self, trainer: Trainer, name: str, script: str) -> list[Setting]:
        """Return the settings that one script trained: `trainer`'s if it has runs of method `name`, else the only one."""
        matches = [setting for setting in self.configs if name in list_method_names(setting)]
        matches = [setting for setting in matches if self.configs[setting]["script"] == trainer.script] or matches
        matches = [setting for setting in matches if self.configs[setting]["code"] == [trainer.code]] or matches
        sources = {(self.configs[each]["script"], *self.configs[each]["code"]): self.configs[each] for each in matches}
        if len(sources) > 1:
            listed = ", ".join(sorted(config["script_name"] for config in sources.values()))
            raise Stop(f"--best-from {self.directory} has {name} from several scripts ({listed}); give one as --script")
        if not sources:
            return []
        ((source, config),) = sources.items()
        is_same_script = config["code"] == [trainer.code] or Path(config["script_name"]).name == trainer.script_name
        if script == "auto" and not (is_same_script or is_stock(config["code"])):
            raise Stop(f"--best-from {self.directory} was trained by {config['script_name']}; choose a script with --script")
        same_source = [setting for setting, each in self.configs.items() if (each["script"], *each["code"]) == source]
        return [setting for setting in same_source if not trainer.algorithm or name in list_method_names(setting)]

    def list_candidates(self, settings: Sequence[Setting], name: str, varied: Sequence[str]) -> tuple[str, list[Candidate]]:
        """Return the metric that ranks the settings of method `name`, and the candidates that have a value of it."""
        settings = [setting for setting in settings if name in list_method_names(setting)]
        is_return_comparable = {"clip_rewards", "shaping_timesteps"}.isdisjoint(varied)
        metric = f"final {self.env_results.metric}" if is_return_comparable else "final score"
        if self.info_name:
            metric = f"final {self.info_name}"
        elif self.env_results.competitive:
            criterion = self.criterion or ("lead" if any(setting.mixed for setting in settings) else "even")
            metric = "lead" if criterion == "lead" else "gap in self-play"
        matches: dict[str, Candidate] = {}
        for setting in (each for each in settings if each.mixed == (metric == "lead")):
            values = {key: value for key, value in get_other_settings(setting).items() if key in varied}
            for agent_index in (0, 1) if metric == "lead" else (0,):
                if list_method_names(setting)[agent_index] != name:
                    continue
                method = Method.from_settings(setting.settings, agent_index) if "regulariser" in setting.settings else None
                candidate = matches.setdefault(json.dumps([method, values], sort_keys=True), Candidate(method, values))
                candidate.failed |= bool(setting.count_runs("failed"))
                if len(setting.get_sample(f"final_{self.info_name or 'length'}")):
                    candidate.results.append(compute_mean_metric(setting, metric, agent_index))
                    candidate.lengths.append(setting.get_sample("final_length").mean())
        return metric, [candidate for candidate in matches.values() if candidate.results]

    def select_best(
        self, trainer: Trainer, names: Sequence[str], given: Collection[str], script: str, skip_ablated: bool
    ) -> list[MethodConfig]:
        """`given` are the settings that the command sets itself. With `skip_ablated`, ablated runs are not candidates."""
        method_configs: list[MethodConfig] = []
        for name in names:
            settings = self.list_comparable_settings(trainer, name, script)
            settings = [each for each in settings if not skip_ablated or each.ablation == "All"]
            varied = [key for key in list_varied_settings(settings) if name != "base" or key not in METHOD_KEYS]
            self.check_varied(varied, given, settings)
            metric, candidates = self.list_candidates(settings, name, varied)
            if not candidates and name == "base":
                method_configs.append(MethodConfig(Method(name, 0.0, math.inf), {}))
                continue
            if not candidates:
                match_type = {"lead": " in a round robin", "gap in self-play": " against itself"}.get(metric, "")
                advice = "finish one, or leave it out of --methods"
                raise Stop(f"--best-from {self.directory} has no finished run of {name}{match_type}; {advice}")
            winner = select_best_candidate(candidates, metric)
            method_configs.append(MethodConfig(winner.method, winner.values))
            argv = format_method_arguments(winner.method)[1:] if winner.method else [name]
            argv += trainer.format_arguments(winner.values)
            length = f" at {self.env_results.up_to:,} timesteps" if self.env_results.up_to else ""
            logger.warning(f"Best of {len(candidates)}: {shlex.join(argv)} ({metric} {fmean(winner.results):.4g}{length})")
            self.log_dropped_settings(trainer, settings[0], winner, {*varied, *given})
        return method_configs

    def log_dropped_settings(self, trainer: Trainer, tuned: Setting, winner: Candidate, chosen: Collection[str]) -> None:
        """Log the flags that all tuning runs shared and that the new runs will not have."""
        new_settings = trainer.read_config(*trainer.format_arguments(winner.values))["settings"]
        excluded = {*chosen, *UNRANKABLE_KEYS, *ABLATED_SETTINGS}
        shared = {name: value for name, value in get_other_settings(tuned).items() if name not in excluded}
        differing = {name: value for name, value in shared.items() if new_settings.get(name) not in (value, None)}
        dropped = shlex.join(trainer.format_arguments(differing))
        if dropped and dropped not in self.logged_notes:
            self.logged_notes.add(dropped)
            logger.warning(
                f"note: what did not vary is not carried over. To train as in the tuning, add after the --: {dropped}"
            )

    def check_varied(self, varied: Sequence[str], given: Collection[str], settings: Sequence[Setting]) -> None:
        for name in varied:
            if name in UNRANKABLE_KEYS:
                directories = {each.settings.get(name): each.runs[0].config.run_directory.parents[1] for each in settings}
                listed = "; ".join(f"{value} in {directory}" for value, directory in directories.items())
                raise Stop(
                    f"--best-from cannot rank runs that differ in {format_flag(name)} ({listed}); give the directory of one"
                )
            if name in given:
                raise Stop(f"--best-from chooses {format_flag(name)}, which varies in {self.directory}; leave that flag out")


def compute_mean_metric(setting: Setting, metric: str, agent_index: int) -> float:
    """Return the mean of `metric` over seeds."""
    if metric == "lead":
        return (1, -1)[agent_index] * setting.get_sample("late_distance").mean()
    if metric == "gap in self-play":  # per seed, so that large leads of opposite agents do not cancel
        return abs(setting.get_sample("late_distance")).mean()
    return setting.get_sample(metric.replace(" ", "_", 1)).mean()


def select_best_candidate(candidates: Sequence[Candidate], metric: str) -> Candidate:
    """Rank a candidate with a failed run below all others, since its surviving seeds are a biased sample."""
    if metric == "gap in self-play":  # the dissertation breaks a tie in favour of longer episodes
        return max(candidates, key=lambda each: (not each.failed, -fmean(each.results), fmean(each.lengths)))
    return max(candidates, key=lambda each: (not each.failed, fmean(each.results)))
