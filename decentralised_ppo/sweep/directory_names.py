"""The names in a run's path, CONDITIONS/METHOD/seed_N. Equal settings get the same path, and different ones never do."""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from decentralised_ppo.storage.method_labels import METHOD_KEYS, format_ablation


class Method(NamedTuple):
    regulariser: str
    xi: float
    kappa: float

    @staticmethod
    def from_settings(settings: dict[str, Any], agent_index: int = 0) -> Method:
        regulariser, xi, kappa = (settings[name][agent_index] for name in Method._fields)
        return Method(regulariser, xi, kappa or math.inf)


def format_number(value: float) -> str:
    return str(value).removesuffix(".0")


def sanitise_file_name(text: str) -> str:
    """Return `text` with the characters that are unsafe in a file name replaced."""
    return re.sub(r"[^A-Za-z0-9_.+=-]+", "_", text).strip("_.")


def compute_short_hash(value: Any) -> str:
    """Return 8 hexadecimal digits of the hash of `value` as JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def get_conditions(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings other than the method and the seed."""
    return {name: value for name, value in settings.items() if name not in METHOD_KEYS and name != "seed"}


def list_differences(settings: dict[str, Any], others: Iterable[dict[str, Any]]) -> list[str]:
    """Return NAME=VALUE for each condition in `settings` in which one of `others` differs."""
    conditions = get_conditions(settings)
    differing = {name for other in others for name, value in conditions.items() if other.get(name, value) != value}
    return [f"{name}={json.dumps(value, sort_keys=True)}" for name, value in conditions.items() if name in differing]


def format_method(method: Method) -> str:
    name, xi, kappa = method
    xi_suffix = f"_xi={format_number(xi)}" if name != "base" else ""
    return name + xi_suffix + (f"_kappa={format_number(kappa)}" if kappa < math.inf else "")


def get_method_directory_name(settings: dict[str, Any]) -> str:
    names = [format_method(Method.from_settings(settings, index)) for index in range(len(settings.get("regulariser", [])))]
    row = format_ablation(settings).replace("ζ₀", "zeta").replace("−", "-")
    return sanitise_file_name(
        "_vs_".join(dict.fromkeys(names or [settings["algorithm"].lower()])) + ("" if row == "All" else f"_{row}")
    )
