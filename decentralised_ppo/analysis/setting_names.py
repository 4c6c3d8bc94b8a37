"""Grouping keys, sort keys and the shortest unambiguous names for settings."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from decentralised_ppo.analysis.provenance import ScriptVersion
from decentralised_ppo.storage.method_labels import METHOD_KEYS, NAMES, format_ablation, format_method_label, list_method_names

Settings = dict[str, Any]
ABLATIONS = ("All", "BZ", "CLR", "EB", "SR")
POOL_KEYS = ("partners", "train_agents")  # part of the method: a run with a pool is compared with self-play
TO_ASCII = str.maketrans({"ξ": "xi", "κ": "kappa", "ζ": "zeta", "₀": "0", "−": "-"})


def make_key(*values: Any) -> str:
    """Return a key that is equal for equal JSON `values`, regardless of the order of keys, and for 20 and 20.0."""
    return json.dumps(json.loads(json.dumps(values), parse_int=float), sort_keys=True)


def normalise_name(name: str) -> str:
    """Return the same string for `RECO(neg) ξ=−0.1` and `reco_neg_xi=-0.1`."""
    return re.sub(r"[\s_(),\[\]]", "", name.translate(TO_ASCII).lower())


def get_conditions(settings: Settings) -> Settings:
    """Return `settings` without the seed and the keys that define the method."""
    return {name: value for name, value in settings.items() if name not in METHOD_KEYS and name not in ("seed", *POOL_KEYS)}


def format_settings(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def format_ablation_suffix(settings: Settings) -> str:
    return "" if (ablation := format_ablation(settings)) == "All" else f" [{ablation}]"


def make_name_sort_key(name: str, order: Sequence[str]) -> tuple[int, str]:
    """Names in `order` sort first, in that order, and all others alphabetically."""
    return (order.index(name) if name in order else len(order)), name


def make_value_sort_key(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (float("inf"), make_key(value))


def make_agent_sort_keys(settings: Settings) -> list[tuple[Any, ...]]:
    """Return a key for each agent's method: base first, then the dissertation's order, then increasing |ξ| and κ."""
    methods = [make_name_sort_key(name, list(NAMES.values())) for name in list_method_names(settings)]
    magnitudes = ([abs(value or 0) for value in settings.get(name) or []] for name in ("xi", "kappa"))
    return list(zip_longest(methods, *magnitudes, fillvalue=0))[: len(methods)]


def make_setting_sort_key(version: ScriptVersion, settings: Settings) -> tuple[Any, ...]:
    """Mixed teams sort last, after runs with a pool, and an edited script sorts after the stock script."""
    agent_keys = make_agent_sort_keys(settings)
    ablation_key = make_name_sort_key(format_ablation(settings), ABLATIONS)
    values = [(name, make_value_sort_key(value)) for name, value in sorted(get_conditions(settings).items())]
    method_key = len(set(agent_keys)) > 1, [str(settings.get(name) or "") for name in POOL_KEYS], agent_keys, ablation_key
    return *method_key, not version.is_stock, version.script, version.code, values


def find_varying_keys(group: Sequence[Settings]) -> list[str]:
    """Return the keys with several values in `group`. A key's absence, as of an edited script's flag, is not a value."""
    values = defaultdict(set)
    for settings in group:
        for name, value in settings.items():
            values[name].add(make_key(value))
    return sorted(name for name in values if len(values[name]) > 1)


def make_suffixes(members: Sequence[tuple[ScriptVersion, Settings]]) -> list[str]:
    """Return each distinct member's suffix: its pool, its script, and the conditions that vary for its script and algorithm."""
    conditions, scripts = defaultdict(list), defaultdict(set)
    for version, settings in members:
        algorithm = make_key(settings.get("algorithm"))
        conditions[version.script, algorithm].append(get_conditions(settings))
        scripts[algorithm].add(version.script)
    varying_keys = {key: find_varying_keys(group) for key, group in conditions.items()}
    versions = dict.fromkeys(version for version, _ in members)
    script_names = {version: version.format_name(versions) for version in versions}
    trained_agents = {make_key(settings.get("train_agents")) for _, settings in members if settings.get("partners")}
    suffixes, name_counts = [], Counter[str]()
    for version, settings in members:
        algorithm = make_key(settings.get("algorithm"))
        varying = {name: settings[name] for name in varying_keys[version.script, algorithm] if name in settings}
        if version.is_stock and len(scripts[algorithm]) > 1:
            varying["script"] = version.script
        if settings.get("partners") and len(trained_agents) > 1:
            varying["train_agents"] = "+".join(settings["train_agents"])
        details = ", ".join(filter(None, [script_names[version], format_settings(varying)]))
        suffix = (f" with {pool}" if (pool := settings.get("partners")) else "") + (f" ({details})" if details else "")
        name_counts[name := format_method_label(settings) + suffix] += 1
        suffixes.append(suffix + (f" #{name_counts[name]}" if name_counts[name] > 1 else ""))
    return suffixes
