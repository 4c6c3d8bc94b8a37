"""Plots of metrics over training."""

from collections.abc import Iterator, Sequence

import numpy as np

from decentralised_ppo.analysis.crossplay import CrossPlay, group_evaluations
from decentralised_ppo.analysis.groups import EnvGroup, Setting, group_by, split_into_chunks
from decentralised_ppo.analysis.labels import Labels
from decentralised_ppo.analysis.metrics import CURVE_POINTS, REWARD_KINDS, Curve, compute_mean_curve
from decentralised_ppo.analysis.sides import get_candidate_sides
from decentralised_ppo.analysis.snapshots import tabulate_snapshots
from decentralised_ppo.report.charts import Chart, Line, Panel, split_into_panels
from decentralised_ppo.report.style import MAX_PANEL_LINES, Palette, Plot

BANDS_CAPTION = "Lines are means over seeds, and bands are 95% intervals; one seed has no band."
UPDATE_METRIC_LABELS = {
    "entropy": "Entropy (nats)",
    "omega": "Ω",
    "clipfrac": "Share of samples clipped",
    "unshifted_clipfrac": "Share clipped without the shift",
    "at_bound": "Share of samples at Ω's bound",
    "xi": "ξ",
}


def _make_mean_line(name: str, colour: str, curves: Sequence[Curve]) -> Line:
    x, mean, half_width = compute_mean_curve(curves)
    return Line(name, colour, x, mean, mean - half_width, mean + half_width)


def _assign_panels(settings: Sequence[Setting]) -> list[tuple[str, list[Setting]]]:
    """Return each panel's title and settings: one panel if it stays legible, else one per script or per method."""
    if len(settings) <= MAX_PANEL_LINES and len(settings) - len({setting.family for setting in settings}) <= 2:
        return [("", list(settings))]
    ppo_settings = [setting for setting in settings if setting.settings.get("regulariser")]
    baselines = group_by([setting for setting in settings if setting not in ppo_settings], lambda setting: setting.script)
    if baselines and len(ppo_settings) + max(map(len, baselines.values())) <= MAX_PANEL_LINES:
        return [(script, [*ppo_settings, *members]) for script, members in baselines.items()]
    bases = {setting.base for setting in settings}
    groups = group_by(
        [setting for setting in settings if setting not in bases],
        lambda setting: f"First agent: {setting.agent_labels[0]}" if setting.mixed else setting.family_names[0],
    )
    return [
        (title, [*(setting for setting in settings if setting in {member.base for member in members}), *members])
        for title, group in groups.items()
        for members in split_into_chunks(group, MAX_PANEL_LINES)
    ]


def _is_constant(curve: Curve) -> bool:
    return bool(np.ptp(curve[1]) <= 1e-9 * abs(curve[1]).max())


def make_curve_chart(env: EnvGroup, colours: Palette, metric: str, axis: str, y_label: str) -> Chart | None:
    """Return the chart of `metric` against `axis`, or None if it would be uninformative."""
    settings = [setting for setting in env.finished_settings if all((metric, axis) in seed.curves for seed in setting.seeds)]
    curves = {setting: [seed.curves[metric, axis] for seed in setting.seeds] for setting in settings}
    metric_label = y_label.partition(",")[0]  # without the agent
    if metric_label == UPDATE_METRIC_LABELS["xi"]:  # a constant ξ is in the setting's name
        curves = {setting: seeds for setting, seeds in curves.items() if not all(map(_is_constant, seeds))}
    lines = {setting: _make_mean_line(setting.name, colours[setting.family], seeds) for setting, seeds in curves.items()}
    for setting, line in lines.items():
        # The first point of a smoothed curve is a single episode, whose interval would dwarf the rest of a long curve.
        if (metric, "episode") in setting.seeds[0].curves and setting.seeds[0].values["episodes"] > CURVE_POINTS:
            line.low[:1] = line.high[:1] = np.nan
    y_values = {y for line in lines.values() for y in line.y[np.isfinite(line.y)].tolist()}
    # A constant episode length is omitted, and so is a stock metric that is always 0, such as base's Ω.
    plot_if_zero = metric == env.metric or metric_label in set(_list_update_metrics(env)) - set(UPDATE_METRIC_LABELS)
    if not y_values or (metric == "length" and len(y_values) == 1) or (y_values == {0} and not plot_if_zero):
        return None
    panels = [Panel(title, y_label, [lines[setting] for setting in members]) for title, members in _assign_panels(list(lines))]
    # Ω differs by a factor of 100 between methods.
    return Chart(f"{env.name}: {y_label}", axis, panels, share_y=not metric.startswith("omega"))


def _make_unfinished_chart(env: EnvGroup, colours: Palette, metric: str, y_label: str) -> Chart | None:
    runs = [(setting, run) for setting in env.settings for run in setting.runs if run.status not in ("finished", "stopped")]
    runs = [(setting, run) for setting, run in runs if (metric, "timestep") in run.metrics.curves]
    panels = []
    for title, group in group_by(runs, lambda pair: pair[0].family_names[0] if len(runs) > MAX_PANEL_LINES else "").items():
        lines = []
        for setting, run in group:
            name = setting.method if title else f"{setting.name}, seed {run.config.seed}"
            x, y = run.metrics.curves[metric, "timestep"]
            nans, marker = np.full(len(x), np.nan), "X" if run.status == "failed" else ">"
            lines.append(Line(f"{name}: {run.status}", colours[setting.family], x, y, nans, nans, end_marker=marker))
        panels.append(Panel(title, y_label, lines))
    return Chart(f"{env.name}: runs that have not finished", "timestep", panels) if panels else None


def _list_update_metrics(env: EnvGroup) -> list[str]:
    """Return the metrics of updates.csv: the stock ones, then those that edited scripts add."""
    return list(dict.fromkeys([*UPDATE_METRIC_LABELS, *(name for seed in env.seeds for name in seed.update_metric_names)]))


def _get_episode_metric_labels(env: EnvGroup) -> dict[str, str]:
    """Return the axis label of each metric of episodes.csv. The first is the metric by which settings are compared."""
    kind = env.reward_kind
    distance = {"distance": f"Distance ({' − '.join(env.agents[:2])})"}
    per_side = {f"{kind}_{side}": f"{kind.capitalize()} of {side}" for side in env.sides or get_candidate_sides(env.agents)}
    per_side = per_side if env.sides or len(env.agents) > 2 else {}
    others = {"length": "Episode length (timesteps)"} | {name: name for name in env.info_names}
    if not env.cooperative:
        return (per_side if env.sides else distance | per_side) | others
    kinds_differ = any(seed.values["mean_score"] != seed.values["mean_return"] for seed in env.seeds)
    team = {name: f"Team {name}" for name in REWARD_KINDS if name == kind or kinds_differ}
    return {env.metric: UPDATE_METRIC_LABELS.get(env.metric, env.metric)} | team | distance | per_side | others


def make_curve_plots(env: EnvGroup, colours: Palette) -> Iterator[Plot]:
    (main_metric, main_label), *others = _get_episode_metric_labels(env).items()
    specs = [(main_metric, "timestep", main_label), (main_metric, "episode", main_label)]
    specs += [(metric, "timestep", label) for metric, label in others]
    has_mixed_teams = any(setting.mixed for setting in env.finished_settings)
    available = {metric for seed in env.seeds for metric, _ in seed.curves}
    for metric in _list_update_metrics(env):
        label = UPDATE_METRIC_LABELS.get(metric, metric)
        # A mean over agents with different methods would describe none of them.
        agents = [agent for agent in env.agents if has_mixed_teams and f"{metric}_{agent}" in available]
        specs += [(f"{metric}_{agent}", "timestep", f"{label}, {agent}") for agent in agents] or [(metric, "timestep", label)]
    note = BANDS_CAPTION + " A mixed team has its last agent's colour." * has_mixed_teams
    for metric, axis, label in dict.fromkeys(specs):
        if chart := make_curve_chart(env, colours, metric, axis, label):
            yield chart.to_plot(f"{metric}-by-{axis}", f"{label} by {axis}. {note}", for_paper=axis == "timestep")
    if chart := _make_unfinished_chart(env, colours, main_metric, main_label):
        caption = "One line for each failed or unfinished run, as far as it got. None is in any mean."
        yield Plot("unfinished", caption, chart.draw, for_paper=False)


def make_snapshot_plots(evaluations: Sequence[CrossPlay], colours: Palette, labels: Labels) -> dict[str, list[Plot]]:
    """Return the plots of evaluated snapshots, by environment."""
    plots: dict[str, list[Plot]] = {}
    for group in group_evaluations(evaluations):
        title, action_mode = group[0].title, group[0].action_mode
        info_labels = {name: name for evaluation in group for name in evaluation.info_names}
        for metric, y_label in (group[0].outcomes | info_labels).items():
            lines = []
            for setting, table in tabulate_snapshots(group, metric, labels):
                curves = [(table.index.to_numpy(), values) for values in table.to_numpy().T]
                lines.append(_make_mean_line(f"{setting.name}, n={len(curves)}", colours[setting.family], curves))
            if lines:
                chart = Chart(f"{title}: evaluation with {action_mode} actions", "timestep", split_into_panels(y_label, lines))
                caption = f"Self-play of each run's snapshots, with {action_mode} actions. {BANDS_CAPTION}"
                plots.setdefault(title, []).append(chart.to_plot(f"{action_mode}-evaluation-{metric}-by-timestep", caption))
    return plots
