"""What an environment keeps across episodes, and the data files that it reads."""

import json
import pickle
import sys
from contextlib import closing

import pytest
import torch
from env_support import save_and_load
from training_support import is_same_run, train

from decentralised_ppo.games import GameSpec, make_games
from decentralised_ppo.games.adapters import episode_replay
from decentralised_ppo.games.adapters.value_encoding import decode_data
from decentralised_ppo.games.provenance import compute_env_hash

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def anchor_every_episode(monkeypatch):
    """Otherwise these short runs would be replayed from their second episode, and need no saved attributes."""
    monkeypatch.setattr(episode_replay, "STEP_TIME_PER_ANCHOR_TIME", 0)


def collect_scores(envs, count):
    return [envs.step(torch.ones(2, 2, dtype=torch.long)).score.tolist() for _ in range(count)]


def resume_curriculum(shape, delay, edit_state=lambda state: state):
    """Return whether `restore` succeeded, and whether the two instances then gave the same rewards."""
    spec = GameSpec("simulator_envs:Curriculum", {"shape": shape, "delay": delay}, adapter_rules=2, num_envs=2)
    with closing(make_games(spec)) as first, closing(make_games(spec)) as second:
        first.reset([1, 2])
        collect_scores(first, 50)
        if not second.restore([edit_state(state) for state in save_and_load(first.state())]):
            return False, False
        expected = collect_scores(first, 40)
        assert expected[-1] != expected[0], "the level must matter"
        return True, collect_scores(second, 40) == expected and first.restore(save_and_load(second.state()))


@pytest.mark.parametrize("shape", ["attribute", "containers", "closure", "global"])
def test_a_level_that_shows_in_the_current_episode_is_restored(shape):
    assert resume_curriculum(shape, 0) == (True, True)


@pytest.mark.parametrize("shape", ["attribute", "object", "class"])
def test_a_level_that_shows_only_later_is_restored(shape):
    assert resume_curriculum(shape, 30) == (True, True)


@pytest.mark.parametrize("shape", ["generator", "new_objects"])
def test_restore_fails_for_a_level_that_cannot_be_set(shape):
    assert resume_curriculum(shape, 30) == (False, False)


def test_a_replay_may_start_many_episodes_before_the_current_one(monkeypatch):
    monkeypatch.setattr(episode_replay, "STEP_TIME_PER_ANCHOR_TIME", 1e9)
    assert resume_curriculum("attribute", 0) == (True, True)


def remove_attributes(state):
    return {key: value for key, value in state.items() if key not in ("anchor", "changes")}


def test_a_checkpoint_with_no_attributes_does_not_restore_a_counter():
    assert resume_curriculum("attribute", 30, remove_attributes) == (False, False)


def test_a_checkpoint_with_no_attributes_restores_a_reset_that_depends_on_the_last_episode():
    spec = GameSpec("lbforaging:Foraging-5x5-4p-1f-v3", {"max_episode_steps": 4}, adapter_rules=2, num_envs=6)
    with closing(make_games(spec)) as envs:
        envs.reset(list(range(1, 7)))
        for actions in torch.randint(6, (42, 6, 4), generator=torch.Generator().manual_seed(0)):
            envs.step(actions)
        assert envs.restore(list(map(remove_attributes, envs.state())))


def test_saved_values_name_no_other_function():
    with pytest.raises(pickle.UnpicklingError):
        decode_data(pickle.dumps(print))


@pytest.mark.parametrize(
    ("shape", "is_exact"), [pytest.param("class", True, marks=pytest.mark.exhaustive), ("generator", False)]
)
def test_a_curriculum_resumes_exactly_or_the_run_records_that_it_did_not(shape, is_exact, tmp_path):
    flags = f"--env-id simulator_envs:Curriculum --env-kwargs shape={shape} delay=22 --update-epochs 1 --threads 1"
    assert train(tmp_path / "parts", f"{flags} --stop-at 128") == train(tmp_path / "parts", flags) == 0
    assert train(tmp_path / "whole", flags) == 0 and is_same_run(tmp_path / "parts", tmp_path / "whole") == is_exact
    assert bool(json.loads((tmp_path / "parts/config.json").read_text())["inexact_resumes"]) != is_exact


def list_data_files(env_id, **kwargs):
    with closing(make_games(GameSpec(env_id, kwargs, adapter_rules=2))) as envs:
        return sorted(path.name for path in envs.data_files)


@pytest.fixture
def data_directory(tmp_path):
    (directory := tmp_path / "data").mkdir()
    for name in ("config.json", "level_1.txt", "level_2.txt", "notes.txt", "map.xml", "old.log"):
        (directory / name).write_text("{}")
    return directory


def test_data_files_are_those_read_or_named_and_never_those_written(data_directory):
    kwargs = {"map_file": str(data_directory / "map.xml"), "log_file": str(data_directory / "old.log")}
    for _ in range(2):  # the second run finds the first one's log and cache
        names = list_data_files("simulator_envs:DataFiles", directory=str(data_directory), **kwargs)
        assert names == ["config.json", "distances.npy", "level_1.txt", "level_2.txt", "map.xml"]
    assert list_data_files("simulator_envs:Clock") == []


def test_files_that_are_read_at_import_or_late_in_a_run_are_data(data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)
    monkeypatch.setattr(sys, "path", [str(data_directory), *sys.path])
    (data_directory / "importing_env.py").write_text(
        "from pathlib import Path\nfrom simulator_envs import Clock\n"
        "CONFIG_PATH = Path(__file__).with_name('config.json')\nCONFIG = CONFIG_PATH.read_text()\n"
        "class parallel_env(Clock):\n"
        "    def load_hard_map(self): return open('map.xml').read()\n"
        "    def write_notes(self): open('notes.txt', 'a').close()\n"
    )
    assert list_data_files("importing_env") == ["config.json", "map.xml"]


def test_runs_before_and_after_an_edit_of_a_level_have_different_hashes(data_directory, tmp_path):
    def train_and_read_hashes(seed):
        flags = f"--env-id simulator_envs:DataFiles --env-kwargs directory={data_directory} --seed {seed} --threads 1"
        assert train(tmp_path / str(seed), f"{flags} --update-epochs 1", updates=1) == 0
        return json.loads((tmp_path / f"{seed}/config.json").read_text())["game_hashes"]

    first, second = train_and_read_hashes(1), train_and_read_hashes(2)
    (data_directory / "level_1.txt").write_text("edited")
    assert first == second != train_and_read_hashes(3) and first != [compute_env_hash("simulator_envs:DataFiles")]
