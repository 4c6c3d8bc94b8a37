#!/usr/bin/env python3
"""Writes tables.md and map.png from the matches that entropy_matches.py has published. It needs no run directory.

Usage: entropy_map.py RESULTS
"""

import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

sys.path[0] = str(Path(__file__).resolve().parents[1])

from decentralised_ppo.analysis.jackknife import Jackknife  # noqa: E402
from decentralised_ppo.analysis.statistics import SIGNIFICANCE_LEVEL, apply_holm_correction  # noqa: E402
from decentralised_ppo.common.intervals import Estimate  # noqa: E402
from decentralised_ppo.errors import Stop, command, file_errors  # noqa: E402
from decentralised_ppo.report.style import make_figure  # noqa: E402
from decentralised_ppo.storage.atomic_write import write_atomic  # noqa: E402
from decentralised_ppo.storage.run_config import wrap_parse_errors  # noqa: E402


class Env(NamedTuple):
    title: str
    score_factor: float = 0.5  # of the team's score; 0.5 gives each agent's
    decimals: int = 2
    episodes: int = 100  # in a match
    max_matches: int = 120  # among a method's seeds


ENVS = {  # by the directory of entropy_study.sh
    "climbing": Env("Climbing"),
    "penalty": Env("Penalty"),
    "stag_hunt": Env("Stag Hunt"),
    "prisoners_dilemma": Env("Prisoner's Dilemma", decimals=1),
    "lever": Env("Lever"),
    "spread": Env("Simple Spread", score_factor=1, decimals=1, episodes=400),
    "ring": Env("Coordination Ring", decimals=0, episodes=20),
}
REFERENCE, FCP = "bonus_0.03", "fcp"
METHODS = {
    REFERENCE: "bonus 0.03, annealed (default)",
    "bonus_0": "no bonus",
    "bonus_0.1": "bonus 0.1",
    "bonus_0.3": "bonus 0.3",
    "reco_neg": "reco_neg",
    "adaptive": "adaptive",
    "curious": "curious",
    FCP: "pool of partners",
}
ACTION_MODES = ("sampled", "greedy")
QUANTITIES = {"own": "own partner", "strangers": "strangers", "gap": "gap", "entropy": "final entropy"}
MATCH_KEY = ["actions", "method", "seed", "other_method", "other_seed"]


class Result(NamedTuple):
    estimate: Estimate
    difference: Estimate | None = None  # from the reference
    p_holm: float | None = None

    @property
    def is_significant(self) -> bool:
        return self.p_holm is not None and self.p_holm < SIGNIFICANCE_LEVEL


type Results = dict[tuple[str, str, str], Result]  # of one environment, by action mode, quantity and method


def read_matches(path: Path) -> pd.DataFrame:
    with wrap_parse_errors(path):
        matches = pd.read_csv(path, dtype={"settings_hash": str, "seed": int, "other_seed": int, "team_score": float})
        return matches[[*MATCH_KEY, "team_score", "entropy", "settings_hash"]]


def compute_mean(matches: pd.DataFrame, values: pd.Series) -> Jackknife:
    runs = zip(zip(matches["method"], matches["seed"]), zip(matches["other_method"], matches["other_seed"]))
    return Jackknife.from_matches(dict(zip(runs, values[matches.index])))


def compute_statistics(matches: pd.DataFrame, method: str, score_factor: float) -> dict[str, Jackknife]:
    """Return the `QUANTITIES` that `matches` have for `method`. Runs that share a pool are not strangers to each other."""
    stranger_method, scores = REFERENCE if method == FCP else method, score_factor * matches["team_score"]
    is_self_play = (matches["method"] == matches["other_method"]) & (matches["seed"] == matches["other_seed"])
    is_forward = (matches["method"] == method) & (matches["other_method"] == stranger_method)
    is_backward = (matches["method"] == stranger_method) & (matches["other_method"] == method)
    own, strangers = matches[is_self_play & (matches["method"] == method)], matches[~is_self_play & (is_forward | is_backward)]
    if own.empty:
        return {}
    statistics = {"own": compute_mean(own, scores), "entropy": compute_mean(own, matches["entropy"])}
    if len(strangers):
        statistics["strangers"] = compute_mean(strangers, scores)
        statistics["gap"] = statistics["strangers"] - statistics["own"]
    return statistics


def compute_results(matches: pd.DataFrame, score_factor: float) -> Results:
    """Each quantity is tested against the reference's, with Holm's correction over the methods."""
    results: Results = {}
    for actions in ACTION_MODES:
        by_method = {name: compute_statistics(matches[matches["actions"] == actions], name, score_factor) for name in METHODS}
        for quantity in QUANTITIES:
            statistics = {method: each[quantity] for method, each in by_method.items() if quantity in each}
            others = statistics.keys() - {REFERENCE} if REFERENCE in statistics else set()
            tests = {method: (statistics[method] - statistics[REFERENCE]).compute_test() for method in others}
            p_values = {method: p for method, (_, p) in tests.items() if p is not None}
            p_holm = dict(zip(p_values, apply_holm_correction(list(p_values.values()))))
            for method, statistic in statistics.items():
                difference = tests[method][0] if method in tests else None
                results[actions, quantity, method] = Result(statistic.compute_test()[0], difference, p_holm.get(method))
    return results


def format_number(value: float, decimals: int) -> str:
    return f"{value:z.{decimals}f}".replace("-", "−")


def format_estimate(estimate: Estimate | None, decimals: int) -> str:
    if estimate is None:
        return ""
    mean, *bounds = (format_number(value, decimals) for value in estimate if value is not None)
    return f"{mean} [{', '.join(bounds)}]" if bounds else mean


def format_table(results: Results, actions: str, decimals: int) -> Iterator[str]:
    header = [f"{actions} actions", "own partner", "minus the default's", "strangers", "minus the default's", "gap", "entropy"]
    yield f"| {' | '.join(header)} |"
    yield "|---" * len(header) + "|"
    for method, label in METHODS.items():
        cells = []
        for quantity in QUANTITIES:
            result = results.get((actions, quantity, method))
            cells.append(format_estimate(result and result.estimate, 2 if quantity == "entropy" else decimals))
            if quantity in ("own", "strangers"):
                difference = format_estimate(result and result.difference, decimals)
                cells.append(f"**{difference}**" if result and result.is_significant else difference)
        if any(cells):
            yield f"| {' | '.join([label, *cells])} |"


def format_page(matches_by_env: dict[str, pd.DataFrame], results_by_env: dict[str, Results]) -> str:
    lines = ["# Entropy and partners: all results", ""]
    lines.append("Brackets hold 95% intervals over seeds, and are absent where all seeds agree. A **bold** difference has")
    lines.append("p < 0.05 after Holm's correction within its column. [The report](../README.md) describes the study.")
    for name, results in results_by_env.items():
        seed_counts = matches_by_env[name].groupby("method")["seed"].nunique()
        counts = "; ".join(f"{label}: {seed_counts[method]}" for method, label in METHODS.items() if method in seed_counts)
        unit = "the team's" if ENVS[name].score_factor == 1 else "each agent's"
        lines += ["", f"## {ENVS[name].title}", "", f"Scores are {unit}. The numbers of seeds are: {counts}."]
        for actions in ACTION_MODES:
            lines += ["", *format_table(results, actions, ENVS[name].decimals)]
    return "\n".join(lines) + "\n"


def draw_map(results_by_env: dict[str, Results]) -> bytes:
    """A cell shows a mean. Its colour is the difference from the reference, relative to the environment's range."""
    figure, axes = make_figure("", 2, 2, 13, 7.5)
    figure.suptitle("Mean score. Blue is above the default and red is below it; * marks p < 0.05 after Holm's correction.")
    for (row, column), ax in np.ndenumerate(axes):
        actions, quantity = ACTION_MODES[row], ("own", "strangers")[column]
        shades = np.full((len(METHODS), len(results_by_env)), np.nan)
        for x, (name, results) in enumerate(results_by_env.items()):
            means = np.array([result.estimate.mean for key, result in results.items() if key[1] in ("own", "strangers")])
            score_range = max(np.ptp(means), abs(means).max() / 4)  # so that a tiny range gets no strong colour
            for y, method in enumerate(METHODS):
                if result := results.get((actions, quantity, method)):
                    shades[y, x] = result.difference.mean / score_range if result.difference and score_range else 0
                    text = format_number(result.estimate.mean, ENVS[name].decimals) + "*" * result.is_significant
                    ax.text(x, y, text, ha="center", va="center", weight="bold" if result.is_significant else "normal")
        ax.imshow(shades, cmap="RdBu", vmin=-1.6, vmax=1.6, aspect="auto")  # light enough for black text
        ax.set_title(f"{QUANTITIES[quantity].capitalize()}, {actions} actions")
        ax.set_xticks(range(len(results_by_env)), [ENVS[name].title.replace(" ", "\n") for name in results_by_env], fontsize=8)
        ax.set_yticks(range(len(METHODS)), list(METHODS.values()) if column == 0 else [""] * len(METHODS))
    figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    return png.getvalue()


@command
def main(argv: list[str]) -> int:
    if len(argv) != 1:
        raise Stop("give the directory of the study's results")
    directory = Path(argv[0])
    matches_by_env = {name: read_matches(path) for name in ENVS if (path := directory / f"{name}.csv").exists()}
    if not matches_by_env:
        raise Stop(f"{directory} has no matches; run a training step of entropy_study.sh first")
    results_by_env = {name: compute_results(matches, ENVS[name].score_factor) for name, matches in matches_by_env.items()}
    with file_errors(directory):
        write_atomic(directory / "tables.md", format_page(matches_by_env, results_by_env).encode())
        write_atomic(directory / "map.png", draw_map(results_by_env))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
