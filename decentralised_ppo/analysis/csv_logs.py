"""Read and validate a run's episodes.csv and updates.csv."""

import csv
import io
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from decentralised_ppo.analysis.run_metadata import RunMetadata
from decentralised_ppo.storage.run_config import wrap_parse_errors

Columns = dict[str, np.ndarray]
DIAGNOSTICS = ("entropy", "omega", "clipfrac", "unshifted_clipfrac", "at_bound")
# The stock scripts' other metrics, which are for monitoring in TensorBoard.
UNREPORTED_METRICS = {"policy_loss", "value_loss", "regulariser_loss", "approx_kl", "old_approx_kl", "explained_variance"}
UNREPORTED_METRICS |= {"actor_grad_norm", "critic_grad_norm"}
UNSHIFTED_REGULARISERS = ("gini_neg", "adaptive")  # the stock regularisers with `shift=False`
INFO_PREFIX = "info_"  # of the columns that hold an environment's own metrics
FORMAT_HINT = "save it with commas between cells and with decimal points"
EXTRA_CELLS_HINT = f"Decimal commas or a missing column name cause this; {FORMAT_HINT}"


def split_column_name(column: str, agents: list[str]) -> tuple[str, str | None]:
    """Split `column` into its metric and its agent, such as entropy and agent_0."""
    agent = max((agent for agent in agents if column.endswith(f"_{agent}")), key=len, default=None)
    return (column.removesuffix(f"_{agent}") if agent else column), agent


def _parse_header(data: bytes) -> list[str]:
    """pandas would rename a duplicate column, and would treat the extra cells of a long first row as an index."""
    text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", newline="")
    rows = csv.reader(text, skipinitialspace=True)
    try:
        header, first_row = [name.strip() for name in next(rows)], next(rows, [])
    except csv.Error as error:
        raise ValueError(f"line {rows.line_num}: {error}") from error
    if len(header) == 1 and (separator := re.search("[;\t|]", header[0])):
        commas = " and has decimal commas" if len(first_row) > 1 else ""
        raise ValueError(f"is not comma-separated: it has {separator[0]!r} between cells{commas}; {FORMAT_HINT}")
    if "step" not in header:
        raise ValueError(f"no column step: it was renamed, or line 1 is not the header. Line 1 is {','.join(header)[:100]!r}")
    if duplicates := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"the column {duplicates[0]} appears twice")
    if len(first_row) > len(header):
        raise ValueError(f"Expected {len(header)} fields in line 2, saw {len(first_row)}. {EXTRA_CELLS_HINT}")
    return header


def _read_table(path: Path, is_complete: bool) -> pd.DataFrame:
    """Return the non-blank rows, indexed by line number."""
    data = path.read_bytes()
    if not is_complete:  # the last line may be partly written
        data = data[: data.rfind(b"\n") + 1]
    if not data.removeprefix(b"\xef\xbb\xbf") or data.isspace():
        raise ValueError("the file is empty")
    if b"\0" in data:  # pandas would silently truncate the cell
        raise ValueError("holds NUL bytes, so it is damaged or not UTF-8 text")
    names = [name or f"unnamed {index}" for index, name in enumerate(_parse_header(data))]
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):  # `_parse_column` reports the cell
            table = pd.read_csv(io.BytesIO(data), header=0, names=names, skip_blank_lines=False, skipinitialspace=True)
    except pd.errors.ParserError as error:
        extra_cells = re.search(r"Expected \d+ fields.*", str(error))
        raise ValueError(f"{extra_cells[0]}. {EXTRA_CELLS_HINT}" if extra_cells else str(error)) from error
    table.index += 2
    return table.dropna(how="all") if table["step"].hasnans else table


def _parse_columns(table: pd.DataFrame, names: list[str], require_finite: bool) -> Columns:
    if missing := [name for name in names if name not in table]:
        raise ValueError(f"no column {missing[0]}: it was renamed or deleted. The columns are {', '.join(table)[:200]!r}")
    return {name: _parse_column(table, name, require_finite) for name in names}


def _parse_column(table: pd.DataFrame, name: str, require_finite: bool) -> np.ndarray:
    cells = table[name].to_numpy()
    values = pd.to_numeric(cells, errors="coerce").astype(float)
    invalid = ~np.isfinite(values) if require_finite else np.isnan(values) & pd.notna(cells)
    if not invalid.any():
        return values
    cell = cells[invalid.argmax()]
    message = f"line {table.index[invalid.argmax()]}: {name} is {'empty or NaN' if pd.isna(cell) else repr(str(cell))}"
    if re.search(r"\d,\d", str(cell)):
        raise ValueError(f"{message}, with a decimal comma or a thousands separator; save it with decimal points only")
    raise ValueError(f"{message}; expected a finite number such as -1234.5")


def _parse_steps(table: pd.DataFrame) -> np.ndarray:
    steps = _parse_columns(table, ["step"], require_finite=True)["step"]
    for invalid, cause in (
        (steps != np.floor(steps), "step is not an integer"),
        (np.diff(steps, prepend=0) < 0, "step decreases; the rows were sorted, or two files were concatenated"),
    ):
        if invalid.any():
            raise ValueError(f"line {table.index[invalid.argmax()]}: {cause}")
    return steps


def _has_no_rows_yet(config: RunMetadata, path: Path) -> bool:
    if config.has_complete_logs:
        return False
    if not path.exists():
        return True
    with path.open("rb") as file:
        return not file.readline().endswith(b"\n")


def read_episodes(config: RunMetadata) -> Columns:
    """Return the columns of episodes.csv, or an empty dict if it has no rows."""
    path = config.run_directory / "episodes.csv"
    with wrap_parse_errors(path):
        if _has_no_rows_yet(config, path):
            return {}
        table = _read_table(path, config.has_complete_logs)
        names = ["length", *(f"{kind}_{agent}" for kind in ("return", "score") for agent in config.agents)]
        # A NaN may be the cause of a failed run.
        columns = {"step": _parse_steps(table)} | _parse_columns(table, names, require_finite=config.status != "failed")
        # An episode whose last `info` lacks a key has an empty cell, which becomes NaN.
        columns |= _parse_columns(table, [name for name in table if name.startswith(INFO_PREFIX)], require_finite=False)
        return columns if len(table) else {}


def _reject_renamed_columns(actual: list[str], expected: list[str]) -> None:
    """A renamed column would be read as an edited script's custom metric, and the stock metric would be silently missing."""

    def normalise_name(name: str) -> str:
        return re.sub(r"[\W_]", "", name.lower())

    missing = {normalise_name(name): name for name in expected if name not in actual}
    for column in actual:
        if original := missing.get(normalise_name(column)):
            raise ValueError(f"the column {original} was renamed to {column!r}; restore its name")


def _drop_unused_omega(columns: Columns, config: RunMetadata) -> None:
    """Remove `omega` and `at_bound` of each agent whose regulariser has `shift=False`, and therefore no Ω.

    For a custom regulariser, the only evidence is an update that logged the agent's entropy without its Ω.
    """
    for agent, regulariser in zip(config.agents, config.settings.get("regulariser") or []):
        omega, entropy = (columns.get(f"{name}_{agent}", np.nan) for name in ("omega", "entropy"))
        if regulariser in UNSHIFTED_REGULARISERS or np.any(np.isnan(omega) & ~np.isnan(entropy)):
            columns.pop(f"omega_{agent}", None)
            columns.pop(f"at_bound_{agent}", None)


def read_updates(config: RunMetadata) -> Columns:
    """Return `step` and, where logged, `seconds`, the diagnostics, ξ and an edited script's custom metrics."""
    path = config.run_directory / "updates.csv"
    with wrap_parse_errors(path):
        if not path.exists() or _has_no_rows_yet(config, path):
            return {}
        table = _read_table(path, config.has_complete_logs)
        is_stock_baseline = config.script_version.is_stock and not config.settings.get("regulariser")
        _reject_renamed_columns(list(table), [f"{name}_{agent}" for name in DIAGNOSTICS for agent in config.agents])
        selected = []
        for column, dtype in table.dtypes.items():
            name, agent = split_column_name(column, config.agents)
            is_custom = name not in UNREPORTED_METRICS and not is_stock_baseline and not name.startswith("unnamed ")
            # A text column without an agent suffix is a user's annotation.
            if name in ("seconds", *DIAGNOSTICS) or (is_custom and (agent or dtype.kind in "if")):
                selected.append(column)
        columns = _parse_columns(table, selected, require_finite=False) | {"step": _parse_steps(table)}
        _drop_unused_omega(columns, config)
        return columns if len(table) else {}
