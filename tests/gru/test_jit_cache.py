"""Numba's cache on disk."""

import pytest

from decentralised_ppo.common import jit


def add_one(x):
    return x + 1


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])  # the index and the machine code
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_a_truncated_file_is_rebuilt(suffix, kept_fraction, tmp_path, monkeypatch):
    def count_cache_hits():
        compiled = jit.cached_jit()(add_one)
        with jit.lock_cache():
            assert compiled(1) == 2
        return compiled.stats.cache_hits.total()

    monkeypatch.setattr(jit, "CACHE_DIRECTORY", tmp_path)
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    (path,) = tmp_path.rglob(f"*.{suffix}")
    content = path.read_bytes()
    path.write_bytes(content[: int(kept_fraction * len(content))])
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


@pytest.mark.slow
def test_a_cache_directory_that_cannot_be_made_is_not_needed(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(jit, "CACHE_DIRECTORY", tmp_path / "file/cache")
    with jit.lock_cache():
        assert jit.cached_jit()(add_one)(1) == 2
