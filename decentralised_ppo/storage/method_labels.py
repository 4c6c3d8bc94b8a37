"""The dissertation's spellings of methods and ablations, from a run's `settings`."""

from typing import Any

NAMES = {"base": "Base", "shannon": "Shannon", "ade": "ADE", "ade_neg": "ADE(neg)", "reco": "RECO", "reco_neg": "RECO(neg)"}
EXTENSION_NAMES = {"gini_neg": "Gini(neg)", "adaptive": "Adaptive"}
NAMES |= EXTENSION_NAMES
DEFAULT_BASE_ZETA = -0.17
SWITCHES = {"carry_omega": "CLR", "entropy_loss": "EB", "shift_logprobs": "SR"}
# The settings that `label` shows. Every other setting describes the environment or the trainer.
METHOD_KEYS = frozenset({"algorithm", "regulariser", "xi", "kappa", "base_zeta", "xi_schedule", "xi_phases", *SWITCHES})


def _format_number(value: float) -> str:
    if not isinstance(value, int | float):
        raise ValueError(f"xi, kappa and base_zeta should be numbers, not {value!r}")
    return f"{value:.12g}".replace("-", "−")


def list_method_names(settings: dict[str, Any]) -> list[str]:
    """Return each agent's method without its parameters. A baseline has one entry, its `algorithm`."""
    names = settings.get("regulariser") or [settings.get("algorithm") or "Unnamed"]
    return [NAMES.get(name, str(name)) for name in names]


def list_agent_labels(settings: dict[str, Any]) -> list[str]:
    """Return each agent's method with its ξ and κ, such as `RECO(neg) ξ=−0.001 κ=20`."""
    labels = list_method_names(settings)
    for key, symbol in (("xi", "ξ"), ("kappa", "κ")):
        for agent_index, (name, value) in enumerate(zip(settings.get("regulariser") or [], settings.get(key) or [])):
            if name != "base" and value is not None:
                labels[agent_index] += f" {symbol}={_format_number(value)}"
    return labels


def format_ablation(settings: dict[str, Any]) -> str:
    """Return the row of the ablation table: `All`, `BZ`, `CLR`, `EB`, `SR`, a schedule of ξ, or several joined by `+`."""
    zeta = settings.get("base_zeta", DEFAULT_BASE_ZETA)
    parts = [] if zeta == DEFAULT_BASE_ZETA else ["BZ" if zeta == 0 else f"ζ₀={_format_number(zeta)}"]
    parts += [name for key, name in SWITCHES.items() if not settings.get(key, True)]
    if (schedule := settings.get("xi_schedule", "constant")) != "constant":
        parts.append(f"{schedule}×{settings.get('xi_phases')}" if schedule == "alternating" else str(schedule))
    return "+".join(parts) or "All"


def join_agent_labels(labels: list[str]) -> str:
    """Return one label if all agents share it, else the labels in agent order."""
    return labels[0] if len(set(labels)) == 1 else " / ".join(labels)


def format_method_label(settings: dict[str, Any]) -> str:
    """Return a run's method or methods, such as `Base`, `RECO ξ=0.1 κ=20 [SR]` or `Base / Shannon ξ=−0.2`."""
    row = format_ablation(settings)
    return join_agent_labels(list_agent_labels(settings)) + ("" if row == "All" else f" [{row}]")
