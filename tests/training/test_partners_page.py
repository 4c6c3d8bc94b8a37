"""docs/partners.md, with its own commands, at a tiny size."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from sweep_support import train_in_process
from training_support import ROOT, ram

import plot_results
from decentralised_ppo.evaluation.cli import main as evaluate
from decentralised_ppo.storage.run_config import read_config
from decentralised_ppo.sweep import cli

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/partners.md").read_text("utf-8")
PROGRAMS = {
    "ppo-sweep": cli.main,
    "ppo-evaluate": evaluate,
    "ppo-plot-results": plot_results.main,
    "ppo-decentralised-ram": ram.main,
}
TINY = "--total-timesteps 192 --num-envs 2 --num-steps 32 --update-epochs 1 --num-minibatches 1 --no-recurrent --no-cuda"
SHRINK = {
    r"--seeds 101 [\d ]*": "--seeds 101 ",
    r"(--seeds 1 2 3|--seeds 11 12) [\d ]*": r"\1 ",
    r"--total-timesteps \S+": f"{TINY} --precision float32 --learning-rate 0.1",
    r"--episodes \d+": "--episodes 2",
}


def run_section(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    text = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)).replace("\\\n", "")
    for large, small in SHRINK.items():
        text = re.sub(large, small, text)
    for program, *argv in map(shlex.split, text.splitlines()):
        assert PROGRAMS[program](argv) == 0


def test_a_pool_leads_to_a_table_whose_strangers_are_held_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "run_locally", train_in_process)
    run_section("From a pool to a paper's table")
    (name,) = {read_config(run)["settings"]["partners"] for run in Path("studies/fcp").glob("*/*/seed_*")}
    assert name.startswith("pool3-")
    assert "FCP" in Path(re.search(r"`(report/paper/\S+\.tex)`", PAGE)[1]).read_text("utf-8")

    result = json.loads(min(Path("evaluations").iterdir()).read_text())
    has_pool = [bool(player["training_partners"]) for player in result["players"]]
    scores = [match["team_score"]["mean"] for match in result["matches"] if sum(has_pool[n] for n in match["seats"]) == 1]
    assert len(scores) == 2 * 3 * 2
    table = pd.read_csv(next(Path("report").rglob("partners.csv")))
    assert table.set_index(["setting", "quantity"])["mean"]["FCP", "strangers"] == pytest.approx(sum(scores) / len(scores))


def test_a_best_response_plays_its_target_in_both_positions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_section("A best response")
    result = json.loads(Path("runs/evaluation-response.json").read_text())
    assert [Path(player["run"]).name for player in result["players"]] == ["response_1", "target_1"]
    assert [match["seats"] for match in result["matches"]] == [[0, 0], [0, 1], [1, 0]]
