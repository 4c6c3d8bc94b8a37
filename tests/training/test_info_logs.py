"""An environment's own metrics in episodes.csv and TensorBoard."""

import shutil

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_support import train, train_until

from decentralised_ppo.training import Run, logs

pytestmark = pytest.mark.slow

FLAGS = "--env-id simple_reference --env-kwargs max_cycles=40"  # the first rollout, of 32 steps, ends no episode


@pytest.fixture(autouse=True)
def report_infos(monkeypatch):
    """Each episode reports its environment's index. From the fourth update on, environment 1 adds a key."""
    log = Run.log

    def report_and_log(run, outcomes, *arguments):
        for index in outcomes.done.nonzero()[:, 1].flip(0).tolist():  # workers may report in any order
            late_info = {'late,\n"key"': 0.5} if index == 1 and run.update >= 3 else {}
            run.games.info_listener(index, {"index": index} | late_info)
        log(run, outcomes, *arguments)

    monkeypatch.setattr(Run, "log", report_and_log)


def test_a_key_gets_a_column_whenever_it_first_appears(tmp_path):
    assert train(tmp_path, FLAGS, 5) == 0
    episodes = pd.read_csv(tmp_path / "episodes.csv")
    assert episodes.info_index.tolist() == [0, 1, 2, 3] * 4
    assert episodes['info_late, "key"'].dropna().to_dict() == {9: 0.5, 13: 0.5}
    assert [event.value for event in EventAccumulator(str(tmp_path)).Reload().Scalars("info/index")] == [1.5] * 4


def test_a_run_resumes_from_a_checkpoint_that_precedes_a_new_column(tmp_path):
    train_until(2, tmp_path / "killed", FLAGS, 5)
    shutil.copytree(tmp_path / "killed", tmp_path / "whole")
    assert train(tmp_path / "whole", FLAGS, 5) == 0
    shutil.copy(tmp_path / "whole/episodes.csv", tmp_path / "killed")
    assert train(tmp_path / "killed", FLAGS, 5) == 0
    assert (tmp_path / "killed/episodes.csv").read_bytes() == (tmp_path / "whole/episodes.csv").read_bytes()


def test_past_the_limit_of_header_changes_only_tensorboard_has_a_key(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logs, "MAX_HEADER_CHANGES", 1)
    assert train(tmp_path, FLAGS, 5) == 0
    assert pd.read_csv(tmp_path / "episodes.csv").columns[-1] == "info_index" and caplog.text.count("only TensorBoard") == 1
    assert 'info/late, "key"' in EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"]
