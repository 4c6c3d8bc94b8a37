"""Plots that compare the settings of one environment, with a row for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from decentralised_ppo.analysis.comparisons import Estimates
from decentralised_ppo.analysis.groups import EnvGroup, Setting
from decentralised_ppo.analysis.round_robin import RoundRobin, find_round_robins
from decentralised_ppo.analysis.statistics import estimate_mean
from decentralised_ppo.common.intervals import Estimate
from decentralised_ppo.report.style import COLUMN_WIDTH, Palette, Plot, inches_to_characters, make_figure, wrap_text

BARS_CAPTION = "Bars are 95% intervals over seeds; one seed has no bar."
METRIC_LABELS = {
    "late_distance": "Distance, last 10% of episodes",
    "final_entropy": "Final entropy (nats)",
    "final_improvement": "Gain in final {metric} (%)",
    "mean_improvement": "Gain in mean {metric} (%)",
    "iqm_return": "IQM of final {metric}",
    "probability_of_improvement": "P(a seed beats one of {reference})",
}
NULL_VALUES = {"final_improvement": 0, "mean_improvement": 0, "late_distance": 0, "probability_of_improvement": 0.5}


def get_metric_label(env: EnvGroup, metric: str) -> str:
    if metric in METRIC_LABELS:
        return METRIC_LABELS[metric].format(reference=env.reference_name, metric=env.metric)
    if metric in (f"final_{env.metric}", f"mean_{env.metric}"):
        return f"Final {env.metric_label}" if metric.startswith("final") else f"Mean {env.metric_label} over training"
    return env.outcomes[metric].replace("final", "Final", 1)


@dataclass
class DotPanel:
    x_label: str
    estimates: Sequence[Estimate | None]  # per row
    reference_value: float | None = None  # drawn as a vertical line
    samples: Sequence[ArrayLike] = ()  # per row, the seeds' values
    is_probability: bool = False


def _make_row_figure(
    title: str, names: Sequence[str], x_labels: Sequence[str], width: float | None
) -> tuple[Figure, list[Axes]]:
    """Make a row for each of `names` and a panel for each of `x_labels`. `width` is as for `Plot.draw`."""
    labels = [wrap_text(name, inches_to_characters(0.42 * width) if width else 60) for name in names]
    line_count = max(label.count("\n") + 1 for label in labels)
    if width:
        figure, (axes,) = make_figure("", 1, len(x_labels), width, 0.7 + len(names) * (0.02 + 0.145 * line_count))
    else:
        screen_width = 1.2 + 0.07 * min(60, max(map(len, labels))) + 2.7 * len(x_labels)
        screen_height = max(1.1 + len(names) * (0.08 + 0.14 * line_count), 2)
        figure, (axes,) = make_figure(title, 1, len(x_labels), screen_width, screen_height)
    label_width = inches_to_characters(0.55 * width / len(x_labels)) if width else 36
    for ax, x_label in zip(axes, x_labels):
        ax.set(xlabel=wrap_text(x_label, label_width), ylim=(len(names) - 0.5, -0.5), yticks=[])
        ax.locator_params(axis="x", nbins=3 if width else 5)
        ax.hlines(range(len(names)), 0, 1, transform=ax.get_yaxis_transform(), color="#eeeeee", linewidth=0.8, zorder=0)
    axes[0].set_yticks(range(len(names)), labels, linespacing=1)
    axes[0].grid(axis="y", visible=False)
    return figure, list(axes)


def draw_dots(title: str, row_colours: dict[str, str], panels: list[DotPanel], in_column: slice, width: float | None) -> Figure:
    """Draw the `panels` that have an estimate. A figure of one column's width has only `panels[in_column]`."""
    selection = in_column if width == COLUMN_WIDTH else slice(4 if width else None)
    panels = [panel for panel in panels if any(panel.estimates)][selection]
    figure, axes = _make_row_figure(title, list(row_colours), [panel.x_label for panel in panels], width)
    for ax, panel in zip(axes, panels):
        for row, (sample, colour) in enumerate(zip(panel.samples, row_colours.values())):
            ax.plot(sample, np.full(np.shape(sample), row), "|", color=colour, alpha=0.5, markersize=8)
        for row, (estimate, colour) in enumerate(zip(panel.estimates, row_colours.values())):
            if estimate:
                ax.plot(np.array(estimate[1:], dtype=float), [row, row], color=colour, linewidth=1.6)
                ax.plot(estimate.mean, row, "o", color=colour, markersize=5)
        if panel.reference_value is not None:
            ax.axvline(panel.reference_value, color="#555555", linestyle=":", linewidth=1)
        if panel.is_probability:
            ax.set_xlim(-0.05, 1.05)
    return figure


def _draw_metrics(
    env: EnvGroup, estimates: dict[Setting, Estimates], colours: Palette, title: str, metrics: list[str], width: float | None
) -> Figure:
    row_colours = {}
    for setting in estimates:
        failed = f" ({count} failed)" if (count := setting.count_runs("failed")) else ""
        row_colours[f"{setting.name}, n={len(setting.seeds)}{failed}"] = colours[setting.family]
    references = [values for setting, values in estimates.items() if setting.is_root_reference]
    panels = []
    for metric in metrics:
        reference = references[0].get(metric) if len(references) == 1 else None
        column = [values.get(metric) for values in estimates.values()]
        samples = [setting.get_sample(metric) for setting in estimates]
        line = NULL_VALUES.get(metric, reference.mean if reference else None)
        panels.append(DotPanel(get_metric_label(env, metric), column, line, samples, metric == "probability_of_improvement"))
    return draw_dots(f"{env.name}: {title}", row_colours, panels, slice(2 if env.sides else 1), width)


def _draw_time_to_90(env: EnvGroup, colours: Palette, width: float | None) -> Figure:
    times = {setting: setting.time_to_90 for setting in env.finished_settings if setting.time_to_90 is not None}
    title = f"{env.name}: time to 90% of {env.reference_name}"
    figure, (ax,) = _make_row_figure(title, [setting.name for setting in times], ["Share of episodes played (%)"], width)
    for row, (setting, time) in enumerate(times.items()):
        length = time if np.isfinite(time) else 0
        ax.barh(row, length, height=0.7, color=colours[setting.family])
        ax.text(length + 1.5, row, f"{time:.3g}" if length else "never", va="center", fontsize=8)
    ax.set(xlim=(0, 112), xticks=range(0, 101, 25))
    return figure


def _make_standings_plot(env: EnvGroup, round_robin: RoundRobin, colours: Palette) -> Iterator[Plot]:
    labels = {"first": "Lead as first agent", "second": "Lead as second agent", "combined": "Lead over both orders"}
    standings = list(map(round_robin.compute_standing, round_robin.methods))
    samples = {label: [standing[name] for standing in standings] for name, label in labels.items()}
    panels = [DotPanel(label, list(map(estimate_mean, rows)), 0, rows) for label, rows in samples.items()]
    families = dict(pair for setting in round_robin.pairings.values() for pair in zip(setting.agent_labels, setting.families))
    row_colours = {method: colours[families[method]] for method in round_robin.methods}
    if any(panels[0].estimates):
        caption = f"Own return minus the opponent's, over the opponents met in both orders. Ticks are seeds. {BARS_CAPTION}"
        title = f"{env.name}: round robin{round_robin.suffix}"
        yield Plot("round-robin-standings", caption, partial(draw_dots, title, row_colours, panels, slice(-1, None)))


def make_dot_plots(env: EnvGroup, estimates: dict[Setting, Estimates], colours: Palette) -> Iterator[Plot]:
    if not estimates:
        return
    for round_robin in find_round_robins(env):
        yield from _make_standings_plot(env, round_robin, colours)
    metrics = list(dict.fromkeys([*env.outcomes, "final_entropy", *[f"mean_{env.metric}"] * env.cooperative]))
    caption = f"Dots are means, and ticks are the n seeds. {BARS_CAPTION}"
    yield Plot("results", caption, partial(_draw_metrics, env, estimates, colours, "results", metrics))
    if env.cooperative and any(setting.base for setting in estimates):
        reference = env.reference_name
        metrics = ["final_improvement", "mean_improvement", "probability_of_improvement", "iqm_return"]
        caption = (
            f"Gains are in percent of the size of {reference}'s {env.metric}. {BARS_CAPTION} "
            "P and the interquartile mean need ten seeds for one."
        )
        yield Plot("against-base", caption, partial(_draw_metrics, env, estimates, colours, f"against {reference}", metrics))
        if any(setting.time_to_90 for setting in estimates):
            caption = f"The share of its episodes that each setting needed to reach the 90th percentile of {reference}'s curve."
            yield Plot("time-to-90", caption, partial(_draw_time_to_90, env, colours))
