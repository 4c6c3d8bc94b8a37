"""The interface between a `Run` and the team that it trains."""

from collections.abc import Sequence
from typing import Any, Literal

from decentralised_ppo.games import Step

Occasion = Literal["periodic", "stopping", "finished"]  # why a checkpoint is saved


class Learner:
    """The run saves and restores every object that a learner refers to, so a subclass may add any attribute."""

    args: Any  # the flags, with the defaults that depend on the environment resolved
    step: Step  # the environments' latest step, which a resume replaces

    def state(self, occasion: Occasion) -> dict[str, Any]:
        """Return the checkpoint's keys that other programs read, such as the weights, as tensors and built-in types."""
        raise NotImplementedError

    def restore(self, checkpoint: dict[str, Any]) -> str | None:
        """Load the keys that `state` returned. Return the reason if the run will differ from an uninterrupted one."""
        raise NotImplementedError

    def snapshot(self) -> dict[str, Any]:
        """Return the part of `state` that evaluation needs."""
        raise NotImplementedError

    def start_from(self, checkpoint: dict[str, Any]) -> None:
        """Load only the weights of another run. Raise RuntimeError or KeyError if they do not fit."""
        raise NotImplementedError

    def list_rollout_buffers(self) -> list[Any]:
        """Return the objects that the stock script overwrites in each rollout. Its checkpoints omit them."""
        return []

    def find_non_finite(self, metrics: Sequence[dict[str, float]]) -> str | None:
        """Return the names of the values that became NaN or infinite in the last update, or None."""
        raise NotImplementedError

    def follows_progress(self) -> bool:
        """Return whether the completed updates depended on the run's length, other than through `Run.progress`."""
        return bool(getattr(self.args, "anneal_lr", False))
