import os

import pytest

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side; those about threads ask with --threads


def pytest_itemcollected(item):
    if item.get_closest_marker("exhaustive"):  # so that -m "not slow" leaves it out
        item.add_marker(pytest.mark.slow)
