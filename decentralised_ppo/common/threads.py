"""A thread pool in which the calling thread also works."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class ThreadPool:
    """The calling thread and `count` − 1 more."""

    def __init__(self, count: int) -> None:
        self.count, self.pool = count, ThreadPoolExecutor(max(count - 1, 1))

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Return `[function(item) for item in items]`, with the threads taking items from a shared queue."""
        indexed_items = list(enumerate(items))
        queue, results = iter(indexed_items), [None] * len(indexed_items)

        def drain_queue() -> None:
            for index, item in queue:  # `next` on a list's iterator is atomic
                results[index] = function(item)

        futures = [self.pool.submit(drain_queue) for _ in range(min(self.count, len(indexed_items)) - 1)]
        try:
            drain_queue()
        finally:
            for future in futures:
                future.result()
        return results
