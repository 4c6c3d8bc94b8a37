"""Parsing --grid."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from decentralised_ppo.errors import Stop
from decentralised_ppo.sweep.argv import format_flag

LITERALS = {"true": True, "false": False, "none": None}


def split_values(text: str) -> list[str]:
    """Split `text` at the commas that lie outside brackets."""
    values, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]


def parse_grid(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Return the unparsed values of each setting."""
    grid: dict[str, list[str]] = {}
    for argument in arguments:
        flag, _, text = argument.partition("=")
        name, values = flag.replace("-", "_"), split_values(text)
        if not name or not all(values):
            raise Stop(f"--grid takes NAME=VALUE,VALUE with no spaces, as in learning-rate=1e-3,3e-4, not {argument!r}")
        if name in grid:
            raise Stop(f"--grid has {format_flag(name)} twice; list its values together")
        grid[name] = values
    return grid


def list_grid_points(grid: dict[str, list[str]]) -> list[dict[str, Any]]:
    """Return every combination of the values. An empty grid has one point, which sets nothing."""

    def parse_value(name: str, text: str) -> Any:
        return LITERALS.get(text.lower(), text if name == "init_from" or text.startswith("{") else text.split())

    return [{name: parse_value(name, text) for name, text in zip(grid, texts)} for texts in product(*grid.values())]
