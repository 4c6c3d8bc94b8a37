"""What all plots share: colours, layout and rendering."""

import io
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from decentralised_ppo.storage.method_labels import NAMES

# Okabe and Ito's colour-blind-safe set for the stock regularisers, then Paul Tol's for other methods.
COLOURS = dict(zip(NAMES.values(), ["#000000", "#E69F00", "#56B4E9", "#0072B2", "#009E73", "#D55E00", "#CC79A7", "#332288"]))
EXTRA_COLOURS = ["#999933", "#882255", "#888888", "#117733", "#AA4499", "#44AA99", "#DDCC77", "#661100", "#6699CC", "#AA4466"]
MARKERS = "os^DvPX*"
MAX_PANEL_LINES = len(MARKERS)
DASHES = ("-", "--", "-.", ":", (0, (6, 1.5)), (0, (4, 1, 1, 1, 1, 1)))
COLUMN_WIDTH, PAGE_WIDTH = 3.25, 6.75  # of a two-column article, in inches
RC_PARAMS = {
    "text.parse_math": False,  # a $ in a user's name is literal
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,  # publishers reject Type 3
}
Palette = dict[str, str]  # colours by method name


class FigureTooLargeError(Exception):
    """A figure cannot be legible at the requested width."""


def make_palette(methods: Iterable[str]) -> Palette:
    return COLOURS | dict(zip(sorted(set(methods) - set(COLOURS)), cycle(EXTRA_COLOURS)))


def wrap_text(text: str, width: int) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False)


def count_wrapped_lines(text: str, width: int) -> int:
    return wrap_text(text, width).count("\n") + 1


def inches_to_characters(inches: float) -> int:
    """Return the number of 8-point characters that fit in a width."""
    return int(inches * 19)


def make_figure(title: str, row_count: int, column_count: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    """Return a figure of `width` by `height` inches, and its axes [row_count, column_count]."""
    figure = Figure(figsize=(width, height), layout="constrained")
    if title:
        figure.suptitle(wrap_text(title, int(10 * width)), fontweight="bold")
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def share_y_limits(axes: Iterable[Axes]) -> None:
    """Give drawn `axes` a common range. Matplotlib's `sharey` takes time quadratic in their number."""
    limits = {ax: ax.get_ylim() for ax in axes}
    for ax in limits:
        ax.set_ylim(min(low for low, _ in limits.values()), max(high for _, high in limits.values()))


def render_pdf(figure: Figure) -> bytes:
    figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return pdf.getvalue()


@dataclass
class Plot:
    name: str
    caption: str
    draw: Callable[[float | None], Figure]  # takes a print width in inches, or None for the screen
    csv: str = ""  # the plotted points
    for_paper: bool = True

    def render_for_screen(self) -> tuple[bytes, bytes]:
        """Return the figure as PNG and as PDF."""
        figure = self.draw(None)
        # Run the layout once. Otherwise `savefig` would draw the figure an extra time for each format.
        if engine := figure.get_layout_engine():
            engine.execute(figure)
        figure.set_layout_engine(None)
        figure.savefig(png := io.BytesIO(), format="png", dpi=130)
        return png.getvalue(), render_pdf(figure)
