"""Run directories written by commit b7af1b5, which every later version must resume, evaluate and plot. Never regenerate them.

Each was stopped after two of three updates. The `_finished_` files hold what that version logged when it resumed.
"""

import json
import shutil

import pandas as pd
import pytest
from training_support import ROOT, ram

import plot_results
from decentralised_ppo.evaluation.cli import main as evaluate

DATA = ROOT / "tests/data/format_1"
FLAGS = "--num-envs 2 --num-steps 64 --total-timesteps 384 --actor-size 4 --critic-size 4 --precision float32 --no-cuda"


@pytest.mark.slow
@pytest.mark.parametrize(("env_id", "extra"), [("simple_spread", ""), ("space_invaders", "--env-kwargs max_cycles=300")])
def test_a_format_1_run_is_evaluated_resumed_and_plotted(env_id, extra, tmp_path):
    run = shutil.copytree(DATA / env_id, tmp_path / "run")
    assert not evaluate([str(run), "--episodes", "2", "--out", str(tmp_path / "evaluation.json")])
    evaluation = json.loads((tmp_path / "evaluation.json").read_text())
    assert evaluation["players"][0]["timesteps"] == 256 and evaluation["matches"][0]["episodes"] == 2

    assert ram.main([*f"--env-id {env_id} {FLAGS} {extra}".split(), "--run-dir", str(run)]) == 0
    for log in ("episodes", "updates"):
        lines, stored_lines = ((directory / f"{log}.csv").read_bytes().splitlines() for directory in (run, DATA / env_id))
        assert lines[0].startswith(stored_lines[0]) and lines[1 : len(stored_lines)] == stored_lines[1:]
        actual, expected = (
            pd.read_csv(path).drop(columns="seconds", errors="ignore")
            for path in (run / f"{log}.csv", DATA / f"{env_id}_finished_{log}.csv")
        )
        new_columns = actual.filter(regex="^xi_").columns  # which that version did not log
        pd.testing.assert_frame_equal(actual.drop(columns=new_columns), expected, rtol=1e-3, atol=1e-5)

    assert not plot_results.main([str(run), "--out", str(tmp_path / "report")])
    (row,) = pd.read_csv(tmp_path / "report/runs.csv").itertuples()
    episodes = pd.read_csv(DATA / f"{env_id}_finished_episodes.csv")
    assert row.status == "finished" and row.mean_score == pytest.approx(episodes.filter(like="score").sum(axis=1).mean())
