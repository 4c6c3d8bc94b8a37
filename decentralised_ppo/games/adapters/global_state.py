"""An environment's `state()`, as the vector that a central critic takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.adapters.env_wrapper import EnvWrapper

MAX_STATE_SIZE = 16_384  # a larger state, such as a whole screen, is not used


def flatten_state(state: Any) -> np.ndarray:
    """Return a new float32 vector. Bytes are divided by 255 if they form an image."""
    parts = list(state.values()) if isinstance(state, Mapping) else state
    if isinstance(parts, (list, tuple)) and not all(map(np.isscalar, parts)):
        return np.concatenate(list(map(flatten_state, parts)))
    values = np.asarray(parts)
    is_image = values.dtype == np.uint8 and values.ndim > 1
    return values.astype(np.float32).ravel() / np.float32(255 if is_image else 1)


class GlobalStateReader:
    """Its first call decides whether the environment has a state, and of what size."""

    def __init__(self, wrapper: EnvWrapper) -> None:
        self.env_id, self.method = wrapper.env_id, wrapper.find_method("state")
        self.size = 0

    def read_state(self) -> np.ndarray | None:
        if not self.method:
            return None
        try:
            state = self.method()
        except NotImplementedError:  # as PettingZoo's base classes raise
            state = None
        vector = flatten_state([] if state is None else state)
        if not (self.size or 0 < len(vector) <= MAX_STATE_SIZE):
            self.method = None
            return None
        self.size = self.size or len(vector)
        if len(vector) != self.size:
            raise Stop(f"--env-id {self.env_id} gave a state() of {len(vector)} values after one of {self.size}; pad it")
        if not np.isfinite(vector).all():
            raise Stop(f"--env-id {self.env_id} gave a state() with NaN or infinity")
        return vector
