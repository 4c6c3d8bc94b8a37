"""Studies of EnvPool's tasks and the matrix games, with frozen partners, and ranked by an environment's own metric."""

from pathlib import Path

import numpy as np
import pytest
from sweep_support import collect_methods, train_in_process
from synthetic_runs import BASE, RECO, write_csv, write_run
from training_support import BATCH, SMALL, read_error_line, train

from decentralised_ppo.storage.run_config import read_config
from decentralised_ppo.sweep import cli

pytestmark = [pytest.mark.usefixtures("temporary_cwd"), pytest.mark.slow]
pytest_plugins = ["sweep_fixtures"]


@pytest.mark.parametrize(
    ("env_id", "name"),
    [("stag_hunt", "stag_hunt"), ("envpool:JaxMARL/overcooked/coord_ring", "envpool_JaxMARL_overcooked_coord_ring")],
)
def test_a_study_trains_and_is_ranked(env_id, name, monkeypatch, dry_run):
    if env_id.startswith("envpool:"):
        pytest.importorskip("envpool")
    monkeypatch.setattr(cli, "run_locally", train_in_process)
    length = f"--total-timesteps {2 * BATCH}" + " --env-kwargs max_episode_steps=20" * env_id.startswith("envpool:")
    assert cli.main(f"seeds {env_id} --methods base --seeds 1 -- {SMALL} {length}".split()) == 0
    (run,) = Path("studies").glob(f"seeds_{name}/{name}_*/base/seed_1")
    assert read_config(run)["status"] == "finished"
    assert [each.env_id for each in dry_run(f"seeds {env_id} --best-from {run.parents[2]} --out o --seeds 2")] == [env_id]
    assert "Best of 1: base" in dry_run.stderr


def test_each_pool_of_partners_has_its_own_directory(monkeypatch, plan_runs, capsys):
    for seed in (5, 6):
        assert train(f"pool/{seed}", f"--seed {seed}", updates=1) == 0
    monkeypatch.setattr(cli, "run_locally", train_in_process)
    study = f"seeds simple_spread --methods base --seeds 5 6 --out o -- {SMALL} --total-timesteps {BATCH}"
    assert cli.main(f"{study} --partners pool/{{seed}}".split()) == 0
    runs = sorted(Path("o").absolute().glob("*/*/seed_*"))
    assert [read_config(run)["options"]["partners"] for run in runs] == [["pool/5"], ["pool/6"]]
    assert runs[0].parent == runs[1].parent

    Path("pool").rename("moved")
    variants = ["--partners moved/{seed}", "--partners=moved", "--partners moved --train-agents agent_0", ""]
    directories = [plan_runs(f"{study} {flags}", small="")[0].run_directory for flags in variants]
    assert directories[0] == runs[0] and len(set(directories)) == 4
    for flags, message in [("--partners .", "outside"), ("--partners pool", "no run"), ("--train-agents a", "needs")]:
        capsys.readouterr()
        assert cli.main(f"{study} {flags}".split()) == 1 and message in read_error_line(capsys)


def test_best_by_ranks_by_an_info_column(dry_run, capsys):
    winner = ("reco", 0.2, 20.0)
    for method, team_return, win_rate in [(RECO, -1, 0.25), (winner, -9, 0.75)]:
        run = write_run("tuned", [team_return] * 20, 1, [method], env_id="simple_spread")
        header, *rows = (run / "episodes.csv").read_text().splitlines()
        table = np.column_stack([np.loadtxt(rows, delimiter=","), np.full(20, win_rate)])
        write_csv(run / "episodes.csv", [header, "info_battle_won"], table)
    write_run("tuned", [-5] * 20, 1, [BASE], env_id="simple_spread")
    study = "seeds simple_spread --best-from tuned --methods reco --seeds 9"
    assert collect_methods(dry_run(study)) == {RECO}
    assert collect_methods(dry_run(f"{study} --best-by info_battle_won")) == {winner}
    assert "final info_battle_won 0.75" in dry_run.stderr
    for criterion, message in [("info_wins", "have info_battle_won"), ("wins", "takes lead"), ("lead", "competitive")]:
        assert cli.main(f"{study} --best-by {criterion}".split()) == 1 and message in read_error_line(capsys)
