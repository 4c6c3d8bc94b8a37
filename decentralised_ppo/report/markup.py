"""Format numbers as text, and tables as Markdown, LaTeX and CSV, with user-supplied names escaped."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import count
from math import floor, log10
from typing import Any

import numpy as np
import pandas as pd

from decentralised_ppo.analysis.statistics import SIGNIFICANCE_LEVEL
from decentralised_ppo.common.intervals import Estimate

MISSING = "–"
MAX_DECIMALS = 12  # further decimals hold only rounding errors
GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi omega"
LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # after a row's \\ these would be its arguments
    | {character: f"${character}$" for character in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "–": "--", "−": "$-$", "±": r"$\pm$"}
    | {letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστυφχψω", GREEK.split())}
    | {"Ω": r"$\Omega$", "₀": "$_0$"}
)


def format_number(value: float | None, uncertainty: float = 0.0) -> str:
    """Use at least two decimals and three significant digits, and enough decimals for two digits of `uncertainty`."""
    if value is None or not np.isfinite(value):
        return MISSING
    value, uncertainty = round(value, MAX_DECIMALS) + 0.0, round(uncertainty, MAX_DECIMALS)  # adding 0.0 turns −0 into 0
    if uncertainty:
        text = f"{value:.{max(2, 1 - floor(log10(uncertainty)))}f}"
        if float(text):
            return text.replace("-", "−")
    if abs(value) < 0.1:
        return f"{value:.3g}".replace("-", "−")
    return (f"{value:.3f}".removesuffix("0") if abs(value) < 1 else f"{value:.2f}").replace("-", "−")


def format_estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return MISSING
    if estimate.low is None or estimate.high is None:
        return format_number(estimate.mean)
    mean, low, high = (format_number(value, estimate.high - estimate.low) for value in estimate)
    return f"{mean} [{low}, {high}]"


def format_plus_minus(mean: float, margin: float | None) -> str:
    return format_number(mean) if margin is None else f"{format_number(mean, margin)} ± {format_number(margin, margin)}"


def format_margin(estimate: Estimate | None) -> str:
    """Format an estimate with a symmetric interval as its mean ± the half-width."""
    if estimate is None:
        return MISSING
    return format_plus_minus(estimate.mean, None if estimate.high is None else estimate.high - estimate.mean)


def format_mean_std(sample: np.ndarray | pd.Series) -> str:
    if not len(sample):
        return MISSING
    return format_plus_minus(sample.mean(), sample.std(ddof=1) if len(sample) > 1 else None)


def format_p_value(p: float | None) -> str:
    """Use enough digits to distinguish `p` from the significance level."""
    if p is None:
        return MISSING
    return next(text for digits in range(2, 18) if float(text := f"{p:.{digits}g}") != SIGNIFICANCE_LEVEL or digits == 17)


def format_percentage(numerator: int, denominator: int) -> str:
    """Use enough decimals that only exact values appear as 0% or 100%."""
    texts = (f"{100 * numerator / denominator:.{decimals}f}" for decimals in count())
    return next(text for text in texts if numerator in (0, denominator) or 0 < float(text) < 100) + "%"


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(LATEX_ESCAPES)


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def escape_csv_formula(cell: Any) -> Any:
    """Prefix text that a spreadsheet would evaluate as a formula with an apostrophe."""
    return "'" + cell if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def format_csv(rows: list[dict[str, Any]]) -> str:
    cells = [{escape_csv_formula(name): escape_csv_formula(cell) for name, cell in row.items()} for row in rows]
    return pd.DataFrame(cells, dtype=object).to_csv(index=False, lineterminator="\n")


@dataclass
class Table:
    """Formatted cells. A column in which every cell is missing is omitted."""

    name: str
    caption: str
    rows: list[dict[str, str]]
    ranked_columns: Mapping[str, int] = field(default_factory=dict)  # 1 if the highest value is best, −1 if the lowest
    for_paper: bool = True
    optional_columns: Collection[str] = ()  # also omitted if they are all 0, or repeat an earlier column

    def __post_init__(self) -> None:
        columns: dict[str, list[str]] = {}
        for name in dict.fromkeys(name for row in self.rows for name in row):
            cells = [row.get(name, MISSING) for row in self.rows]
            is_redundant = name in self.optional_columns and (set(cells) <= {"0", MISSING} or cells in columns.values())
            if set(cells) != {MISSING} and not is_redundant:
                columns[name] = cells
        self.header = list(columns)
        self.cells = [[row.get(name, MISSING) for name in self.header] for row in self.rows]

    def to_markdown(self) -> str:
        lines = (" | ".join(map(escape_markdown, row)) for row in [self.header, ["---"] * len(self.header), *self.cells])
        return escape_markdown(self.caption) + "\n\n" + "".join(f"| {line} |\n" for line in lines)

    def to_latex(self) -> str:
        """Return a plain `tabular`, which needs no package."""
        header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in [self.header, *self.cells])
        begin = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}"
        comment = "% " + " ".join(self.caption.split())
        return "\n".join([comment, begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])
