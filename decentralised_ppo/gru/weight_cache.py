"""A network's weights in a kernel's own type and layout."""

from collections.abc import Callable
from typing import Any


class WeightCache:
    """Keeps the converted weights only while `frozen` is true. A copy or a pickle of it is empty."""

    __graph_opaque__ = True  # its contents change no result, so a graph's guard must not compare them

    def __init__(self) -> None:
        self.frozen = False
        self.weights: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()

    def get_weights(self, convert: Callable[[], Any]) -> Any:
        if not self.frozen:
            return convert()
        if self.weights is None:
            self.weights = convert()
        return self.weights
