"""The benchmark's --suite: when it stops a run, which seconds it counts, and its table."""

import json
import subprocess
import sys
import time

import pytest
from forked_process import ForkedPopen
from training_support import BATCH, SMALL, read_error_line

from benchmarks import cli, suite
from benchmarks.suite import Result, Task

# Saves a snapshot every 100 timesteps, and waits a little between them.
FAKE_TRAINER = """
import pathlib, sys, time
(snapshots := pathlib.Path(sys.argv[-1], "snapshots")).mkdir(parents=True)
for timestep in range(100, int(sys.argv[-3]) + 1, 100):
    (snapshots / f"{timestep}.pt").touch()
    time.sleep(0.01)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("target_score", "expected"), [(3, (True, 400)), (7, (False, 600))])
def test_a_run_ends_at_its_first_confirmed_snapshot_or_at_three_times_the_target(target_score, expected, monkeypatch):
    evaluation_seconds = []

    def evaluate_snapshot(task, run_directory, timestep, seed):
        """The first evaluation is 1 too high, and takes an hour."""
        evaluation_seconds.append(3600)
        return timestep / 100 - (seed != 5)

    read_clock = time.monotonic
    monkeypatch.setattr(suite.time, "monotonic", lambda: read_clock() + sum(evaluation_seconds))
    monkeypatch.setattr(suite, "evaluate_snapshot", evaluate_snapshot)
    result = suite.measure_run(Task("env", "team score", target_score, 200, 1), [sys.executable, "-c", FAKE_TRAINER], 5, 60)
    assert (result.reached, result.timesteps) == expected and list(result.scores) == list(range(100, expected[1] + 1, 100))
    assert 0 < result.seconds < 60


def test_the_table_has_medians_and_their_geometric_mean():
    spread = [Result(1, True, 100, 2, 1, {}), Result(2, False, 900, 90, 9, {}), Result(3, True, 200, 4, 3, {})]
    lines = suite.format_suite_table({"spread": spread, "smax_3m": [Result(1, False, 800, 25, 12, {})]}).splitlines()
    assert lines[2] == "| spread | team score -38.5 | 2 of 3 | 200 | 4.0 | 3.0 |"
    assert lines[4] == "| geometric mean |  |  | 400 | 10.0 | 6.0 |"


@pytest.mark.slow
def test_a_real_run_is_evaluated_and_stopped(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(subprocess, "Popen", ForkedPopen)
    monkeypatch.setitem(suite.TASKS, "spread", Task("simple_spread_v2", "episode length", 25, 10 * BATCH, 4))
    assert cli.main(f"--suite --tasks spread --seeds 3 --json {tmp_path}/out.json -- {SMALL}".split()) == 0
    (run,) = json.loads((tmp_path / "out.json").read_text())["runs"]["spread"]
    assert run["scores"] == {str(BATCH): 25} and f"| 1 of 1 | {BATCH} |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--tasks chess", "cramped_room"), ("--seeds", "one seed"), ("-- --total-timesteps 9", "sets --total")],
)
def test_bad_input_is_refused_in_one_line(flags, message, capsys):
    assert cli.main(["--suite", *flags.split()]) == 1 and message in read_error_line(capsys)
