"""Each setting's results with its own partner and with strangers or, in a competitive environment, its exploitability."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from decentralised_ppo.analysis.comparisons import Comparison, adjust_p_values
from decentralised_ppo.analysis.crossplay import CrossPlay, Match, group_evaluations, list_players
from decentralised_ppo.analysis.groups import EnvGroup, Setting, group_by
from decentralised_ppo.analysis.jackknife import Jackknife, RunKey
from decentralised_ppo.analysis.players import SELF_PLAY, STRANGERS, TRAINING_PARTNERS, group_players
from decentralised_ppo.analysis.references import assign_evaluation_bases
from decentralised_ppo.common.intervals import Estimate


@dataclass
class PartnerResult:
    """One setting's quantities: `own`, `strangers`, `gap` and `greedy_gain`, or `first`, `second` and `exploitability`."""

    setting: Setting
    samples: pd.DataFrame  # [seeds, quantities]
    statistics: dict[str, Jackknife]
    stranger_setting: Setting | None = None
    has_pool_matches: bool = False  # whether `own` is with its training partners, not with its own agents

    def estimate_quantity(self, quantity: str) -> Estimate | None:
        return self.statistics[quantity].compute_test()[0] if quantity in self.statistics else None


@dataclass
class PartnerStudy:
    """The evaluation files of one environment and action mode. A run may be in several of them."""

    files: list[CrossPlay]
    results: list[PartnerResult] = field(default_factory=list)

    def __post_init__(self) -> None:
        first = self.files[0]
        self.title, self.action_mode, self.competitive = first.title, first.action_mode, first.competitive
        self.metric = "score" if self.competitive else first.requested_metric or "score"
        self.matches = [match for file in self.files for match in file.matches if all(p.is_trained for p in match.players)]
        self.matches = [match for match in self.matches if self.metric in match.values]
        self.setting_by_player = group_players(list_players(self.matches))
        self.settings = list(dict.fromkeys(self.setting_by_player.values()))
        self.matches_by_settings = group_by(self.matches, lambda match: frozenset(self.list_settings(match)))

    @cached_property
    def env(self) -> EnvGroup:
        """The evaluated settings, as references and labels take them."""
        return EnvGroup(self.settings, metric=self.metric)

    @property
    def main_quantity(self) -> str:
        return "exploitability" if self.competitive else "strangers"

    def list_settings(self, match: Match) -> list[Setting]:
        return [self.setting_by_player[player] for player in match.players]

    def average_repeats(self, matches: Iterable[Match]) -> dict[tuple[RunKey, ...], float]:
        """Return the metric by each agent's run."""
        groups = group_by(matches, lambda match: tuple(zip(self.list_settings(match), (p.seed for p in match.players))))
        return {runs: float(np.mean([match.values[self.metric] for match in group])) for runs, group in groups.items()}

    def select_matches(self, relation: str, *settings: Setting) -> list[Match]:
        return [match for match in self.matches_by_settings.get(frozenset(settings), []) if match.relation == relation]

    def find_stranger_setting(self, setting: Setting) -> Setting | None:
        """Runs that trained on one pool are not strangers to each other, so they are measured with held-out self-play runs."""
        candidates = [setting]
        if setting.has_pool:
            candidates = [other for other in self.settings if other is setting or not other.has_pool]
            candidates.sort(key=lambda other: (other is not setting.base, not other.is_reference, other is not setting))
        return next((other for other in candidates if self.select_matches(STRANGERS, setting, other)), None)

    def measure_partners(self, setting: Setting, greedy_values: dict[tuple, float], entropies: dict[tuple, float]) -> None:
        """`greedy_values` and `entropies` are by `PlayerRecord.weights_key`."""
        if not (stranger_setting := self.find_stranger_setting(setting)):
            return
        strangers = self.average_repeats(self.select_matches(STRANGERS, setting, stranger_setting))
        samples = pd.DataFrame({"strangers": _average_by_seed(strangers, setting)})
        pool_matches = [match for match in self.matches if match.relation == TRAINING_PARTNERS and setting.has_pool]
        with_pool = _average_by_seed(self.average_repeats(pool_matches), setting)
        self_play = _average_by_seed(self.average_repeats(self.select_matches(SELF_PLAY, setting)), setting)
        keys = pd.Series({p.seed: p.weights_key for p, other in self.setting_by_player.items() if other is setting})
        samples["own"] = with_pool if len(with_pool) else self_play
        samples["gap"] = samples["strangers"] - samples["own"]
        samples["greedy_gain"] = keys.map(greedy_values.get).astype(float) - self_play
        samples["entropy"] = keys.map(entropies.get).astype(float)
        statistics = {"strangers": Jackknife.from_matches(strangers)} | _make_means(setting, samples[["own", "greedy_gain"]])
        if "own" in statistics:
            statistics["gap"] = statistics["strangers"] - statistics["own"]
        self.results.append(PartnerResult(setting, samples, statistics, stranger_setting, bool(len(with_pool))))

    def measure_exploitability(self, setting: Setting) -> None:
        """A best response to a run has only that run as its training partner. Of several, the strongest counts."""
        rows = []
        for match in (match for match in self.matches if len(match.players) == 2):
            for index, quantity in enumerate(("first", "second")):
                responder, target = match.players[index], match.players[1 - index]
                if self.setting_by_player[target] is setting and responder.training_partners == {target.identity}:
                    rows.append((target.seed, quantity, responder.identity, match.scores[index]))
        if rows:
            by_responder = pd.DataFrame(rows).pivot_table(index=[0, 2], columns=1, values=3)
            samples = by_responder.groupby(level=0).max().reindex(columns=["first", "second"])
            samples["exploitability"] = samples.mean(axis=1, skipna=False)  # the value of playing first cancels
            self.results.append(PartnerResult(setting, samples, _make_means(setting, samples)))

    def compare_quantity(self, quantity: str) -> dict[Setting, Comparison]:
        """Test each setting against its base, with Holm's correction over the settings."""
        statistics = {result.setting: result.statistics.get(quantity) for result in self.results}
        comparisons = {}
        for setting, statistic in statistics.items():
            if not setting.is_root_reference:
                comparison = comparisons[setting] = Comparison(setting.name, [setting], subject=quantity)
                if setting.base is None:
                    comparison.untested_reason = setting.no_base_reason
                elif statistic and (base_statistic := statistics.get(setting.base)):
                    comparison.difference, comparison.p = (statistic - base_statistic).compute_test()
                    comparison.untested_reason = f"a test needs {'two' if self.competitive else 'three'} seeds on each side"
                else:
                    comparison.untested_reason = "it or its reference lacks the matches for this"
        adjust_p_values(comparisons.values())
        return comparisons

    def make_seed_matrix(self, setting: Setting) -> pd.DataFrame:
        """Return the metric [first agent's seed, the other run's seed], with seeds that play well together adjacent."""
        rows = []
        for runs, value in self.average_repeats(self.matches_by_settings.get(frozenset([setting]), [])).items():
            seeds = list(dict.fromkeys(seed for _, seed in runs))
            rows.append((seeds[0], seeds[-1], value))
        all_seeds = sorted({seed for row in rows for seed in row[:2]})
        if len(all_seeds) < 2 or all(first == other for first, other, _ in rows):
            return pd.DataFrame()
        matrix = pd.DataFrame(rows).pivot_table(index=0, columns=1, values=2).reindex(index=all_seeds, columns=all_seeds)
        similarities = squareform(pd.concat([matrix, matrix.T]).groupby(level=0).mean().to_numpy(), checks=False)
        distances = np.nanmax(similarities) - np.nan_to_num(similarities, nan=np.nanmean(similarities))
        order = hierarchy.leaves_list(hierarchy.linkage(distances.clip(min=0), "average", optimal_ordering=True))
        return matrix.iloc[order, order]


def _average_by_seed(matches: dict[tuple[RunKey, ...], float], setting: Setting) -> pd.Series:
    """Return the mean of the `matches` in which each run of `setting` played."""
    rows = [(seed, value) for runs, value in matches.items() for other, seed in set(runs) if other is setting]
    return pd.Series([value for _, value in rows], [seed for seed, _ in rows], dtype=float).groupby(level=0).mean()


def _make_means(setting: Setting, samples: pd.DataFrame) -> dict[str, Jackknife]:
    """Return the mean of each column of `samples` that has a value."""
    columns = {str(name): column.dropna() for name, column in samples.items() if column.notna().any()}
    return {
        name: Jackknife.from_matches({((setting, seed),): value for seed, value in column.items()})
        for name, column in columns.items()
    }


def _index_final_entropies(envs: Sequence[EnvGroup]) -> dict[tuple, float]:
    runs = [(env, run) for env in envs for setting in env.settings for run in setting.finished_runs]
    return {(run.config.run_key, env.up_to): run.metrics.values.get("final_entropy", np.nan) for env, run in runs}


def _index_greedy_values(files: Sequence[CrossPlay], study: PartnerStudy) -> dict[tuple, float]:
    """Return each run's greedy self-play in the environment of `study`, if its actions are sampled."""
    files = [file for file in files if file.env_key == study.files[0].env_key and file.action_mode == "greedy"]
    matches = [match for file in files for match in file.matches if match.relation == SELF_PLAY]
    groups = group_by(matches if study.action_mode == "sampled" else [], lambda match: match.players[0].weights_key)
    return {key: float(np.mean([match.values.get(study.metric, np.nan) for match in group])) for key, group in groups.items()}


def find_partner_studies(files: Sequence[CrossPlay], envs: Sequence[EnvGroup], reference: str | None) -> list[PartnerStudy]:
    """`envs` holds the training runs, if the report has them. Environments with sides have no partner study."""
    groups = group_evaluations([file for file in files if file.kind == "cross-play" and not file.sides])
    studies = [study for study in map(PartnerStudy, groups) if study.settings]
    assign_evaluation_bases([study.env for study in studies], envs, reference)
    for study in studies:
        greedy_values, entropies = _index_greedy_values(files, study), _index_final_entropies(envs)
        for setting in study.settings:
            if study.competitive:
                study.measure_exploitability(setting)
            else:
                study.measure_partners(setting, greedy_values, entropies)
    return [study for study in studies if study.results]
