"""Line charts with 95% intervals, which can be drawn for the screen or for print, and exported as CSV."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.transforms import offset_copy

from decentralised_ppo.analysis.groups import group_by, split_into_chunks
from decentralised_ppo.common.intervals import Estimate
from decentralised_ppo.report import style
from decentralised_ppo.report.markup import escape_csv_formula
from decentralised_ppo.report.style import COLUMN_WIDTH, DASHES, MARKERS, Plot, count_wrapped_lines, wrap_text

INTEGER_AXES = ("timestep", "episode")
TICK_WIDTH = 12  # characters


@dataclass(eq=False)
class Line:
    name: str
    colour: str
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray  # NaN where there is no interval
    high: np.ndarray
    is_horizontal: bool = False  # a single value, drawn across the panel
    end_marker: str = ""  # for an unfinished run, the marker at its last point
    seed_points: np.ndarray | None = None  # [seeds, 2], drawn as small dots around a line of one point

    @classmethod
    def from_points(cls, name: str, colour: str, points: Sequence[tuple[float, Estimate | None]], **options: Any) -> Line:
        rows = np.array([(x, *estimate) for x, estimate in points if estimate], dtype=float).reshape(-1, 4)
        x, y, low, high = rows[rows[:, 0].argsort()].T
        return cls(name, colour, x, y, low, high, **options)


@dataclass
class Panel:
    title: str
    y_label: str
    lines: list[Line]
    has_legend: bool = True  # on the screen; in print, every panel has one
    for_paper: bool = True


def split_into_panels(y_label: str, lines: list[Line]) -> list[Panel]:
    """Return as many panels as are needed for each of `lines` to have its own marker."""
    return [Panel("", y_label, chunk) for chunk in split_into_chunks(lines, style.MAX_PANEL_LINES)]


@dataclass
class Chart:
    title: str
    x_label: str
    panels: list[Panel]
    error_bars: bool = False  # points with error bars, rather than curves with bands
    log_x: bool = False
    ticks: dict[float, str] = field(default_factory=dict)
    column_count: int | None = None  # on the screen
    share_y: bool = True  # among the panels with the same `y_label`
    y_is_fraction: bool = False

    def to_plot(self, name: str, caption: str, for_paper: bool = True) -> Plot:
        return Plot(name, caption, self.draw, self.to_csv(), for_paper)

    def to_csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["quantity", "line", escape_csv_formula(self.x_label), "mean", "ci_low", "ci_high"])
        panel_by_line = {line: panel for panel in self.panels for line in panel.lines}  # a base may be in several panels
        for line, panel in panel_by_line.items():
            line_name = f"{panel.title}: {line.name}" if self.error_bars and panel.title else line.name
            names = escape_csv_formula(panel.y_label), escape_csv_formula(line_name)
            is_categorical = self.ticks and not line.is_horizontal
            x = [escape_csv_formula(self.ticks[x]) for x in line.x] if is_categorical else _format_cells(line.x, 15)
            writer.writerows((*names, *row) for row in zip(x, *map(_format_cells, (line.y, line.low, line.high))))
        return text.getvalue()

    def draw(self, width: float | None = None) -> Figure:
        """Draw for print at `width` inches, or for the screen if `width` is None."""
        panels = [panel for panel in self.panels if panel.for_paper or not width]
        figure, axes, legend_width = self._make_grid(panels, width)
        extra_tick_lines = max((count_wrapped_lines(text, TICK_WIDTH) - 1 for text in self.ticks.values()), default=0)
        for ax, panel in zip(axes, panels):
            styles = _make_line_styles(panel.lines, for_print=bool(width))
            handles = {wrap_text(line.name, legend_width): self._draw_line(ax, line, styles[line]) for line in panel.lines}
            self._format_axes(ax, panel, width)
            if panel.has_legend or width:
                _add_legend(ax, handles, len(axes) == 1 and width != COLUMN_WIDTH, extra_tick_lines)
        if self.share_y:
            for group in group_by(zip(axes, panels), lambda pair: pair[1].y_label).values():
                style.share_y_limits(ax for ax, _ in group)
        return figure

    def _make_grid(self, panels: list[Panel], width: float | None) -> tuple[Figure, list[Axes], int]:
        """Return the figure, its axes, and the width of its legends in characters. In print, the caption replaces the title."""
        count = len(panels)
        default_count = min(count, 2 if count == 4 else 3)
        column_count = 1 if width == COLUMN_WIDTH else default_count if width else self.column_count or default_count
        legend_on_right = count == 1 and width != COLUMN_WIDTH
        legend_width = style.inches_to_characters(2 if legend_on_right else width / column_count - 0.9) if width else 48
        names_by_panel = [{line.name for line in panel.lines} for panel in panels]
        legend_lines = max(sum(count_wrapped_lines(name, legend_width) for name in names) for names in names_by_panel)
        if width:
            size = width, max(2.4, 0.3 + 0.15 * legend_lines) if legend_on_right else 2.1 + 0.145 * legend_lines
        elif legend_on_right:
            size = 8.5, max(4, 0.8 + 0.17 * legend_lines)
        else:
            panel_width, panel_height = (3.2, 2.4) if self.error_bars else (4.2, 3)
            size = max(6, panel_width * column_count), panel_height + 0.16 * legend_lines
        row_count = ceil(count / column_count)
        figure, axes = style.make_figure("" if width else self.title, row_count, column_count, size[0], row_count * size[1])
        for unused in axes.flat[count:]:
            unused.remove()
        return figure, list(axes.flat[:count]), legend_width

    def _draw_line(self, ax: Axes, line: Line, line_style: dict[str, Any]) -> Any:
        has_interval = np.isfinite(line.low)
        if line.is_horizontal:
            if has_interval.any():
                ax.axhspan(line.low[0], line.high[0], color=line.colour, alpha=0.08, linewidth=0)
            return ax.axhline(line.y[0], color=line.colour, linestyle=":", linewidth=1.2)
        if line.end_marker:
            return ax.plot(line.x, line.y, f"--{line.end_marker}", color=line.colour, linewidth=1, markevery=[-1])[0]
        if self.error_bars or len(line.x) == 1:
            line_style = {"marker": "o"} | line_style | {"markevery": None}
        colour = line_style["color"]
        if self.error_bars:
            ax.vlines(line.x[has_interval], line.low[has_interval], line.high[has_interval], color=colour, linewidth=1)
        elif has_interval.any():
            ax.fill_between(line.x, line.low, line.high, facecolor=colour, alpha=0.13, linewidth=0)
        if line.seed_points is not None:
            x, y = line.seed_points.T
            ax.scatter(x, y, s=8, color=colour, marker=line_style["marker"], alpha=0.45, linewidths=0)
            line_style |= {"linestyle": "none", "markersize": 6}
        return ax.plot(line.x, line.y, **line_style)[0]

    def _format_axes(self, ax: Axes, panel: Panel, width: float | None) -> None:
        is_integer = self.x_label in INTEGER_AXES
        ax.set(
            xlabel=wrap_text(self.x_label.capitalize() if is_integer else self.x_label, 36), ylabel=wrap_text(panel.y_label, 28)
        )
        # An explicit `y` disables Matplotlib's automatic title placement, which runs at every draw.
        ax.set_title(wrap_text(panel.title, 32 if width or self.error_bars else 48), y=1)
        if is_integer:
            ax.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))
        if self.log_x:
            ax.set_xscale("log")
            ax.xaxis.set_major_formatter("{x:g}")
            ax.minorticks_off()
            if len(values := {x for line in panel.lines if not line.is_horizontal for x in line.x}) <= 4:
                ax.set_xticks(sorted(values))
        if self.ticks:
            ax.set_xticks(list(self.ticks), [wrap_text(text, TICK_WIDTH) for text in self.ticks.values()])
            ax.set_xlim(min(self.ticks) - 0.4, max(self.ticks) + 0.4)
        if self.y_is_fraction:
            ax.set_ylim(-0.03, 1.03)
        ax.locator_params(axis="y", nbins=5)


def _format_cells(values: np.ndarray, digits: int = 10) -> list[str]:
    spec = f".{digits}g"
    return [format(value, spec) if value == value else "" for value in values.tolist()]  # NaN is an empty cell


def _make_line_styles(lines: Sequence[Line], for_print: bool) -> dict[Line, dict[str, Any]]:
    """Lines of one colour differ in shade and marker. In print, which may be greyscale, all differ in marker and dashes."""
    styles: dict[Line, dict[str, Any]] = {}
    for colour, group in group_by(lines, lambda line: line.colour).items():
        rgb = np.array(to_rgb(colour))
        shades = np.linspace(1, -1, len(group)) * min(0.4, 0.08 * (len(group) - 1))
        for group_index, (line, shade) in enumerate(zip(group, shades)):
            styles[line] = {"color": tuple(rgb + shade * (1 - rgb if shade > 0 else rgb)), "linewidth": 1.3}
            index = lines.index(line) if for_print else group_index
            if for_print or len(group) > 1:
                styles[line] |= {"marker": MARKERS[index % len(MARKERS)], "markersize": 4.5, "markevery": (index / 40, 0.2)}
            if for_print:
                styles[line] |= {"linestyle": DASHES[index % len(DASHES)], "linewidth": 1, "markersize": 4}
                styles[line] |= {"markeredgecolor": "black", "markeredgewidth": 0.4}
    return styles


def _add_legend(ax: Axes, handles: dict[str, Any], on_right: bool, extra_tick_lines: int) -> None:
    anchor: dict[str, Any] = {"bbox_to_anchor": (1, 1)} if on_right else {"bbox_to_anchor": (0, 0), "borderaxespad": 0}
    legend = ax.legend(handles.values(), handles, loc="upper left", labelspacing=0.25, **anchor)
    if not on_right:  # a fixed offset below the x-axis, independent of the panel's height
        offset = -34 - 10 * (ax.get_xlabel().count("\n") + extra_tick_lines)
        legend.set_bbox_to_anchor((0, 0), offset_copy(ax.transAxes, ax.get_figure(root=True), y=offset, units="points"))
