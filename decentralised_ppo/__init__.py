"""The ground that the training scripts stand on, and the tools around them. docs/layout.md is the map."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from decentralised_ppo.policies.policy import load_policy

__all__ = ["load_policy"]


def __getattr__(name: str) -> Any:
    """Imports `load_policy` on first use, so that sweeps and reports do not wait for torch."""
    if name == "load_policy":
        from decentralised_ppo.policies.policy import load_policy

        return load_policy
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
