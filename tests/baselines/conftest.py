import pytest

from decentralised_ppo.baselines import random_play


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def full_random_play():
    """A test requests this if it depends on the statistics of random play."""


@pytest.fixture(autouse=True)
def short_random_play(request, monkeypatch):
    """Shorten random play to the paper's episode length, since it would take most of a small test's time."""
    if "full_random_play" not in request.fixturenames:
        monkeypatch.setattr(random_play, "MIN_STEPS_PER_ENV", 0)
        monkeypatch.setattr(random_play, "MIN_TIMESTEPS", 0)
