"""Figures and tables sized for a two-column article, and a LaTeX document that previews them."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any

import matplotlib

from decentralised_ppo.analysis.groups import split_into_chunks
from decentralised_ppo.report.markup import Table, escape_latex
from decentralised_ppo.report.style import COLUMN_WIDTH, PAGE_WIDTH, FigureTooLargeError, Plot, render_pdf

FIGURE_WIDTHS = {"column": COLUMN_WIDTH, "page": PAGE_WIDTH}
MAX_FIGURE_HEIGHT = 7.5  # inches, which leaves space on a page for the caption
RC_PARAMS: Any = {
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # the first resembles Times, and Matplotlib bundles both
    **dict.fromkeys(["font.size", "axes.titlesize", "axes.labelsize", "legend.fontsize"], 8),
    "legend.handlelength": 2.8,  # long enough to show a dash pattern
    "axes.linewidth": 0.6,
    "grid.linewidth": 0.4,
}
# In points, at 8-point type. The table widths are those of LaTeX's article class, slightly below a typical journal's.
TABLE_WIDTHS = {"table": 229.0, "table*": 469.0}
CHARACTER_WIDTH, CAPITAL_WIDTH, CELL_PADDING, MIN_NAME_WIDTH = 4.5, 6.8, 8.0, 85.0
SPECIAL_CHARACTER_WIDTHS = dict.fromkeys(" .,[]il", 2.8) | dict.fromkeys("−±%=#&mw", 7.1)
BOLD_WIDTH_FACTOR = 1.16
MAX_TABLE_LINES = 50
MAX_PENDING_FLOATS = 12  # LaTeX limits the number of floats that await placement
PREAMBLE = r"""\documentclass[twocolumn]{article}
\usepackage[textwidth=6.75in,textheight=9in,columnsep=0.25in]{geometry}
\usepackage{booktabs,graphicx,tabularx}
\begin{document}
"""


def _find_best_cells(table: Table) -> set[tuple[int, int]]:
    """Return (row, column) pairs. Values that are equal as printed are all best, unless the whole column is equal."""
    cells = set()
    for column, title in enumerate(table.header):
        sign = table.ranked_columns.get(title, 0)
        matches = [re.match(r"−?[\d.]+(e−?\d+)?", row[column]) for row in table.cells]
        values = {row: sign * float(match[0].replace("−", "-")) for row, match in enumerate(matches) if match}
        if len(set(values.values())) > 1:
            cells |= {(row, column) for row, value in values.items() if value == max(values.values())}
    return cells


def _wrap_title(table: Table, column: int) -> list[str]:
    """Wrap the title of `column` to about the width of its cells."""
    title = table.header[column]
    longest_word = min(20, max(map(len, title.split()), default=1))
    return textwrap.wrap(title, max(longest_word, *(len(row[column]) for row in table.cells)))


def _estimate_text_width(text: str) -> float:
    """Slightly overestimate the width in Computer Modern, which is wider than Times."""
    return sum(SPECIAL_CHARACTER_WIDTHS.get(char, CAPITAL_WIDTH if char.isupper() else CHARACTER_WIDTH) for char in text)


def _estimate_columns_width(table: Table, columns: Sequence[int]) -> float:
    widths = []
    for column in columns:
        factor = BOLD_WIDTH_FACTOR if table.header[column] in table.ranked_columns else 1
        cell_width = max(_estimate_text_width(row[column]) for row in table.cells) * factor
        widths.append(CELL_PADDING + max([cell_width, *map(_estimate_text_width, _wrap_title(table, column))]))
    return sum(widths)


def _split_columns(table: Table, width: float) -> list[list[int]]:
    """Split the columns after the first into blocks that each fit in `width` together with the first."""
    available = width - min(MIN_NAME_WIDTH, _estimate_columns_width(table, [0]))
    blocks: list[list[int]] = [[]]
    for column in range(1, len(table.header)):
        if blocks[-1] and _estimate_columns_width(table, [*blocks[-1], column]) > available:
            blocks.append([])
        blocks[-1].append(column)
    return blocks


def _escape_breakable(text: str) -> str:
    """Escape `text`, and allow line breaks inside words that are too long for a column."""
    words = [textwrap.wrap(word, 10) if len(word) > 14 else [word] for word in text.split()]
    return " ".join(r"\allowbreak{}".join(map(escape_latex, pieces)) for pieces in words)


def _format_tabular(table: Table, columns: list[int], rows: Sequence[int]) -> str:
    best_cells = _find_best_cells(table)

    def format_cell(row: int, column: int) -> str:
        text = escape_latex(table.cells[row][column])
        return rf"\textbf{{\boldmath {text}}}" if (row, column) in best_cells else text

    titles = [r"\\".join(map(escape_latex, _wrap_title(table, column))) for column in columns]
    header = [_escape_breakable(table.header[0]), *(rf"\shortstack[r]{{{text}}}" if r"\\" in text else text for text in titles)]
    body = [[_escape_breakable(table.cells[row][0]), *(format_cell(row, column) for column in columns)] for row in rows]
    header_line, *body_lines = (" & ".join(cells) + r" \\" for cells in [header, *body])
    name_column = r">{\raggedright\arraybackslash\hangindent=1em}X"
    begin = rf"\begin{{tabularx}}{{\linewidth}}{{@{{}}{name_column}{'r' * len(columns)}@{{}}}}"
    return "\n".join([begin, r"\toprule", header_line, r"\midrule", *body_lines, r"\bottomrule", r"\end{tabularx}"])


def render_table(table: Table) -> Iterator[tuple[str, str]]:
    """Yield the float type and the LaTeX of each part of `table`, which has several only if it exceeds a page."""
    float_type = "table" if len(_split_columns(table, TABLE_WIDTHS["table"])) == 1 else "table*"
    blocks = _split_columns(table, TABLE_WIDTHS[float_type])
    name_widths = [max(TABLE_WIDTHS[float_type] - _estimate_columns_width(table, block), 40) for block in blocks]
    # A row's lines, summed over the blocks. The factor allows for the space that wrapping leaves unused.
    row_lines = max(sum(ceil(1.15 * _estimate_text_width(row[0]) / width) for width in name_widths) for row in table.cells)
    rows_per_part = max(1, (MAX_TABLE_LINES - 4 * len(blocks)) // max(1, row_lines))
    comment = f"% {' '.join(table.caption.split())}\n% Put this in a {float_type} environment. It needs booktabs and tabularx."
    for rows in split_into_chunks(range(len(table.cells)), rows_per_part):
        tabulars = "\n\\par\\medskip\\noindent\n".join(_format_tabular(table, block, rows) for block in blocks)
        yield float_type, f"{comment}\n{{\\footnotesize\\setlength{{\\tabcolsep}}{{4pt}}\\noindent\n{tabulars}\\par}}\n"


def render_figure(plot: Plot, width: float) -> bytes | None:
    """Return `plot` as a PDF of `width` inches, or None if it does not fit."""
    with matplotlib.rc_context(RC_PARAMS):
        try:
            figure = plot.draw(width)
        except FigureTooLargeError:
            return None
        return render_pdf(figure) if figure.get_figheight() <= MAX_FIGURE_HEIGHT else None


def format_float(float_type: str, file_name: str, caption: str) -> str:
    """`float_type` is `figure` or `table`, with a `*` to span both columns."""
    command = r"\input" if float_type.startswith("table") else r"\includegraphics[width=\linewidth]"
    body = f"{command}{{{file_name}}}\n\\caption{{{_escape_breakable(caption)}}}"
    return f"\\begin{{{float_type}}}[tp]\n{body}\n\\end{{{float_type}}}\n"


def format_preview(floats: Sequence[str]) -> str:
    pages = map("".join, split_into_chunks(floats, MAX_PENDING_FLOATS))
    return PREAMBLE + "\\sloppy\n" + "\\clearpage\n".join(pages) + "\\end{document}\n"
