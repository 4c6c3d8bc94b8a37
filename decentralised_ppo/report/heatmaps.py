"""Heatmaps of round robins and of cross-play."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from decentralised_ppo.analysis.crossplay import CrossPlay
from decentralised_ppo.analysis.groups import EnvGroup
from decentralised_ppo.analysis.players import SELF_PLAY, STRANGERS
from decentralised_ppo.analysis.round_robin import RoundRobin
from decentralised_ppo.report import style
from decentralised_ppo.report.markup import format_number
from decentralised_ppo.report.style import Plot, inches_to_characters, make_figure, wrap_text
from decentralised_ppo.storage.method_labels import join_agent_labels

CELL_WIDTH = 0.55  # inches, on the screen
MIN_CELL_WIDTH = 0.33  # inches, for a number at 8 points
SELF_PLAY_COLUMN = "Self-play (one run)"


@dataclass
class Heatmap:
    title: str
    label: str  # of the colour bar; in print, which has no colour bar, it is the title
    values: pd.DataFrame
    axis_labels: tuple[str, str]  # of the rows and the columns
    limit: float | None = None  # if given, the colour scale runs from −limit to limit

    def draw_axes(self, ax: Axes, label_width: int, for_print: bool) -> None:
        vmin, vmax = (None, None) if self.limit is None else (-self.limit or -1, self.limit or 1)
        cmap = "cividis" if self.limit is None or for_print else "PuOr"  # in greyscale, a diverging map's ends look the same
        image = ax.pcolormesh(values := self.values.to_numpy(), cmap=cmap, vmin=vmin, vmax=vmax, edgecolors="white", lw=1)
        for row, column in np.argwhere(np.isfinite(values)):
            red, green, blue, _ = image.cmap(image.norm(values[row, column]))
            colour = "black" if 0.3 * red + 0.59 * green + 0.11 * blue > 0.5 else "white"
            text, font_size = format_number(values[row, column]), 8 if for_print else 7.5
            ax.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, fontsize=font_size, in_layout=False)
        rows, columns = ([wrap_text(name, label_width) for name in axis] for axis in self.values.axes)
        ax.set_xticks(np.arange(len(columns)) + 0.5, columns, rotation=40, ha="right", rotation_mode="anchor")
        ax.set_yticks(np.arange(len(rows)) + 0.5, rows)
        ax.set(title=self.label if for_print else self.title, ylabel=self.axis_labels[0], xlabel=self.axis_labels[1])
        ax.invert_yaxis()
        ax.grid(False)
        if SELF_PLAY_COLUMN in self.values and len(columns) > 1:
            ax.axvline(1, color="white", linewidth=4 if for_print else 8)
        if not for_print:
            ax.figure.colorbar(image, ax=ax, label=wrap_text(self.label, 20))


def draw_heatmaps(title: str, heatmaps: Sequence[Heatmap], width: float | None) -> Figure:
    """Draw `heatmaps` of one shape. Print has space only for the first."""
    rows, columns = heatmaps[0].values.axes
    if width:
        if (free_width := width - 0.3 - MIN_CELL_WIDTH * len(columns)) < 0.7:
            raise style.FigureTooLargeError
        label_width = inches_to_characters(label_inches := min(0.3 * width, free_width))
        line_count = max(style.count_wrapped_lines(name, label_width) for name in rows)
        figure, axes = make_figure("", 1, 1, width, 0.8 + 0.65 * label_inches + len(rows) * (0.1 + 0.145 * line_count))
    else:
        label_width, (row_count, column_count) = 30, (2, 2) if len(heatmaps) == 4 else (1, len(heatmaps))
        size = column_count * (3.5 + CELL_WIDTH * len(columns)), row_count * (2.2 + 0.7 * CELL_WIDTH * len(rows))
        figure, axes = make_figure(title, row_count, column_count, *size)
    for ax, heatmap in zip(axes.flat, heatmaps):
        heatmap.draw_axes(ax, label_width, for_print=bool(width))
    return figure


def make_round_robin_plot(env: EnvGroup, round_robin: RoundRobin) -> Plot:
    means, stds = map(round_robin.aggregate_distances, ("mean", "std"))
    leads = ((means - means.T) / 2).mask(np.eye(len(means), dtype=bool))
    limit = means.abs().max(axis=None)  # a common scale, so that the two effects can be compared
    agent_axes, method_axes = ("First agent", "Second agent"), ("Method", "Opponent")
    heatmaps = [
        Heatmap("As played", "First agent's lead", means, agent_axes, limit),
        Heatmap("Standard deviation", "Standard deviation over seeds", stds, agent_axes),
        Heatmap("The method's effect", "Row's lead, over both orders", leads, method_axes, limit),
        Heatmap("The order's effect", "First agent's lead, over both orders", (means + means.T) / 2, method_axes, limit),
    ]
    caption = (
        "Return minus the opponent's over the last 10% of episodes. What was played is the method's effect plus that of the "
        "agent order, and only pairs that met in both orders can be split so. Blank cells have no result."
    )
    heatmaps = [heatmap for heatmap in heatmaps if heatmap.values.notna().any(axis=None)]
    return Plot("round-robin", caption, partial(draw_heatmaps, f"{env.name}: round robin{round_robin.suffix}", heatmaps))


def _tabulate_lineups(crossplay: CrossPlay, metric: str) -> pd.DataFrame:
    """Return the mean of `metric` [first agent's method, other agents' methods]."""
    columns: dict[str, dict[str, float]] = {name: {} for name in (SELF_PLAY_COLUMN, *crossplay.methods)}
    for lineup in crossplay.lineups:
        column = join_agent_labels(lineup.methods[1:] or lineup.methods)
        if lineup.relation != STRANGERS:
            column = SELF_PLAY_COLUMN if lineup.relation == SELF_PLAY else f"{column}, {lineup.relation}"
        if metric in lineup.values:
            columns.setdefault(column, {})[lineup.methods[0]] = lineup.values[metric].mean()
    return pd.DataFrame(columns, crossplay.methods, dtype=float).dropna(how="all").dropna(how="all", axis=1)


def make_crossplay_plots(crossplay: CrossPlay) -> Iterator[Plot]:
    caption = "Means over matches. Self-play has a column to itself; every other cell is between agents from different runs."
    axis_labels = "First agent", "Other agents"
    if crossplay.kind == "self-play":
        caption, axis_labels = "Means over runs, each with only its own agents.", ("", "")
        if any(player.is_snapshot for player in crossplay.setting_by_player):  # `make_snapshot_plots` draws these
            return
    for metric, label in crossplay.outcomes.items():
        values = _tabulate_lineups(crossplay, metric)
        heatmap = Heatmap("", label, values, axis_labels, values.abs().max(axis=None) if metric == "distance" else None)
        name = crossplay.kind + (f"-{metric}" if len(crossplay.outcomes) > 1 else "")
        yield Plot(name, caption, partial(draw_heatmaps, f"{crossplay.title}: {crossplay.kind}", [heatmap]))
