"""Training flags as lists of arguments: grouping them by setting, removing them, and formatting them from values."""

import json
from collections.abc import Collection, Sequence
from typing import Any


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def group_arguments(argv: Sequence[str]) -> dict[str, list[str]]:
    """Return each flag's arguments by setting name: `anneal_lr` for `--no-anneal-lr`. The last of a repeated flag counts."""
    groups: dict[str, list[str]] = {}
    group: list[str] = []
    for argument in argv:
        if argument.startswith("--") or not groups:
            name = argument.partition("=")[0].replace("-", "_").lstrip("_").removeprefix("no_")
            group = groups[name] = []
        group.append(argument)
    return groups


def remove_flags(argv: Sequence[str], names: Collection[str]) -> list[str]:
    return [argument for name, group in group_arguments(argv).items() if name not in names for argument in group]


def format_value(value: Any) -> list[str]:
    """Return the arguments that follow a flag to give it `value`, a setting from config.json."""
    if isinstance(value, list):
        return [argument for item in value for argument in format_value(item)]
    return [json.dumps(value) if isinstance(value, dict) else str(value)]
