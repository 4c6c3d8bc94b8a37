"""Plots of results against the value of a swept flag."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from decentralised_ppo.analysis.groups import EnvGroup, Setting, group_by, split_into_chunks
from decentralised_ppo.analysis.setting_names import (
    POOL_KEYS,
    Settings,
    find_varying_keys,
    format_ablation_suffix,
    make_key,
    make_suffixes,
    make_value_sort_key,
)
from decentralised_ppo.report.charts import Chart, Line, Panel
from decentralised_ppo.report.dot_plots import BARS_CAPTION, get_metric_label
from decentralised_ppo.report.style import MAX_PANEL_LINES, Palette, Plot
from decentralised_ppo.storage.method_labels import join_agent_labels

MIN_LOG_AXIS_RATIO = 10  # of the largest value to the smallest
AGENT_LABEL_KEYS = ("algorithm", "regulariser", "xi", "kappa")
Sweep = dict[Setting, float]  # the settings on one line, with their x-coordinates


def _make_line(name: str, sweep: Sweep, metric: str, colours: Palette) -> Line:
    colour = colours[next(iter(sweep)).family]
    return Line.from_points(name, colour, [(x, setting.estimate_mean(metric)) for setting, x in sweep.items()])


def _make_chart(
    env: EnvGroup, x_label: str, columns: list[tuple[str, dict[str, Sweep]]], colours: Palette, **options: Any
) -> Chart:
    """Make a row of panels per metric. A base that a whole panel shares, and that is on no line, is a horizontal line."""
    metrics = list(dict.fromkeys([*env.outcomes, *[f"mean_{env.metric}"] * env.cooperative, "final_entropy"]))
    metrics = [metric for metric in metrics if any(setting.estimate_mean(metric) for setting in env.finished_settings)]
    panels = []
    for row, metric in enumerate(metrics):
        for title, sweeps in columns:
            lines = [_make_line(name, sweep, metric, colours) for name, sweep in sweeps.items()]
            members = {setting for sweep in sweeps.values() for setting in sweep}
            base, *other_bases = {setting.base for setting in members}
            if base and not other_bases and base not in members and (estimate := base.estimate_mean(metric)):
                lines.append(Line.from_points(base.name, colours[base.family], [(np.nan, estimate)], is_horizontal=True))
            panels.append(
                Panel(title, get_metric_label(env, metric), lines, has_legend=row == 0, for_paper=metric in env.outcomes)
            )
    column_count = len(columns) if len(columns) > 1 else None
    return Chart(
        f"{env.name}: sensitivity to {x_label}", x_label, panels, error_bars=True, column_count=column_count, **options
    )


def make_xi_chart(env: EnvGroup, colours: Palette) -> Chart | None:
    with_xi = [setting for setting in env.finished_settings if not setting.mixed and setting.get_parameter("xi")]
    columns = []
    for title, settings in group_by(with_xi, lambda setting: setting.family_names[0] + setting.variant).items():
        sweeps = {
            "no κ" if kappa is None else f"κ={kappa:g}": {member: abs(member.get_parameter("xi") or 0) for member in members}
            for kappa, members in group_by(settings, lambda setting: setting.get_parameter("kappa")).items()
        }
        if len(settings) > 1:
            columns.append((title, sweeps))
    return _make_chart(env, "|ξ|", columns, colours, log_x=True) if columns else None


def _make_x_axis(values: Sequence[Any]) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the x-coordinate of each of `values`, by its key, and the `Chart` options for that axis."""
    if all(type(value) in (int, float) for value in values):
        log_x = min(values) > 0 and max(values) / min(values) >= MIN_LOG_AXIS_RATIO
        return {make_key(value): value for value in values}, {"log_x": log_x}
    distinct = {make_key(value): value for value in sorted(values, key=make_value_sort_key)}
    return {key: index for index, key in enumerate(distinct)}, {"ticks": dict(enumerate(map(str, distinct.values())))}


def _make_flag_chart(env: EnvGroup, flag: str, colours: Palette) -> Chart | None:
    """Make a line for each group of settings that differ only in `flag`."""

    def omit_flag(setting: Setting) -> Settings:
        return {name: value for name, value in setting.settings.items() if name != flag}

    with_flag = [setting for setting in env.finished_settings if flag in setting.settings]
    by_other_flags = group_by(with_flag, lambda setting: (setting.script_version, make_key(omit_flag(setting))))
    groups = [group for group in by_other_flags.values() if len(group) > 1]
    if not groups:
        return None
    x_by_key, options = _make_x_axis([setting.settings[flag] for group in groups for setting in group])
    suffixes = make_suffixes([(group[0].script_version, omit_flag(group[0])) for group in groups])
    lines = [
        (
            group[0],
            join_agent_labels(group[0].agent_labels) + format_ablation_suffix(omit_flag(group[0])) + suffix,
            {member: x_by_key[make_key(member.settings[flag])] for member in group},
        )
        for group, suffix in zip(groups, suffixes)
    ]
    columns = [
        (title, {name: sweep for _, name, sweep in chunk})
        for title, members in group_by(
            lines, lambda line: line[0].family_names[-1] if len(lines) > MAX_PANEL_LINES else ""
        ).items()
        for chunk in split_into_chunks(members, MAX_PANEL_LINES)
    ]
    return _make_chart(env, flag, columns, colours, **options)


def make_sensitivity_plots(env: EnvGroup, colours: Palette) -> Iterator[Plot]:
    if chart := make_xi_chart(env, colours):
        yield chart.to_plot("sensitivity", f"Results against the size of ξ, with a line for each κ. {BARS_CAPTION}")
    for flag in find_varying_keys([setting.settings for setting in env.finished_settings]):
        if flag not in (*AGENT_LABEL_KEYS, *POOL_KEYS) and (chart := _make_flag_chart(env, flag, colours)):
            caption = f"Results against {flag}. Settings on one line differ in nothing else. {BARS_CAPTION}"
            yield chart.to_plot(f"sensitivity-{flag}", caption)
