"""The ways to start a baseline, and an edited copy of a family's file."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from baseline_support import ALGORITHMS, BATCH, import_family, make_argv, read_networks, train_baseline
from case_selection import mark_exhaustive_except
from training_support import ROOT, read_error_line

from decentralised_ppo.baselines import BASELINES_DIRECTORY, FAMILIES, FAMILY_BY_ALGORITHM, FAMILY_FILES, SHARED_FILES, cli
from decentralised_ppo.evaluation.cli import main as evaluate
from decentralised_ppo.policies.probe import passes_team_probe
from decentralised_ppo.storage.code_hash import STOCK
from decentralised_ppo.storage.run_config import read_config
from decentralised_ppo.storage.run_directory import read_checkpoint

RUN = Path("run")


def run_file(path, flags, monkeypatch):
    """As `python PATH FLAGS`, but in this process."""
    monkeypatch.setattr(sys, "argv", [str(path), *flags])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit) as exit:
        runpy.run_path(str(path), run_name="__main__")
    return exit.value.code


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_file_trains_as_stock_code(family, monkeypatch):
    """If the code is not stock after a change to the baselines, run scripts/mark_stock.py."""
    flags = make_argv(family, f"--total-timesteps {BATCH} --run-dir run")
    assert run_file(FAMILY_FILES[family], flags, monkeypatch) == 0
    config = read_config(RUN)
    assert (config["script"], config["code"]) == (f"baselines/{family}", [STOCK])
    assert config["settings"]["env_id"] == "lee_simple_reference"


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", mark_exhaustive_except(ALGORITHMS, "rmappo", "dron", "qmix", "commnet", "maddpg"))
def test_a_copy_of_release_0_5_1_trains_as_todays_file_does(algorithm, monkeypatch):
    """What these files import and override is the public interface. Never edit them to make this pass."""
    family = FAMILY_BY_ALGORITHM[algorithm]
    directory = ROOT / "tests/data/release_0_5_1/scripts"
    shutil.copy(directory / f"{family}.txt", "frozen.py")
    assert run_file("frozen.py", make_argv(algorithm, f"--total-timesteps {3 * BATCH} --run-dir run"), monkeypatch) == 0
    assert train_baseline(algorithm, "today") == 0
    torch.testing.assert_close(read_networks(RUN), read_networks(Path("today")), rtol=0, atol=0)


def test_the_code_covers_every_file_that_decides_what_is_learned():
    others = {path.stem for path in set(BASELINES_DIRECTORY.glob("*.py")) - {*SHARED_FILES, *FAMILY_FILES.values()}}
    assert others == {"__init__", "buffer_file", "cli"}


def test_one_command_reaches_every_family(capsys):
    assert cli.main([*make_argv("drqn")[2:], "--algorithm=DRQN", "--total-timesteps", str(BATCH), "--run-dir", "run"]) == 0
    assert read_config(RUN)["settings"]["algorithm"] == "DRQN"
    assert cli.main(["--help"]) == 0 and "commnet, maddpg" in capsys.readouterr().out
    for flags, problem in (([], "is missing"), (["--algorithm", "vdn"], "'vdn' is unknown")):
        assert cli.main(flags) == 1 and f"--algorithm {problem}; choose from mappo" in read_error_line(capsys)


@pytest.mark.slow
def test_the_package_alone_trains_on_the_studys_envs_and_lists_them_without_torch(tmp_path):
    (tmp_path / "decentralised_ppo").symlink_to(BASELINES_DIRECTORY.parent)  # as in a wheel, there is no script and no scripts/
    flags = make_argv("ppo", f"--env-id lee_simple_tag --total-timesteps {BATCH} --run-dir run")
    program = f"""
import runpy, sys
import decentralised_ppo.baselines
assert "torch" not in sys.modules
sys.modules.update(scripts=None, ppo_decentralised_ram=None)
sys.argv[1:] = {flags}
runpy.run_module("decentralised_ppo.baselines.mappo", run_name="__main__", alter_sys=True)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    config = read_config(RUN)
    assert (config["status"], config["settings"]["env_id"]) == ("finished", "lee_simple_tag")


@pytest.mark.slow
@pytest.mark.parametrize(
    "old, new",
    [
        ("return dueling(self.body(obs))", "return dueling(self.body(obs.tanh()))"),
        pytest.param("greedy = True", "greedy = False", marks=pytest.mark.exhaustive),
    ],
)
def test_an_edited_copy_has_its_own_code_and_is_not_played_as_stock(old, new, monkeypatch, capsys):
    source = FAMILY_FILES["dqn"].read_text("utf-8")
    assert old in source
    Path("my_dqn.py").write_text(source.replace(old, new), "utf-8")
    assert run_file("my_dqn.py", make_argv("dqn", f"--total-timesteps {BATCH} --run-dir run"), monkeypatch) == 0
    config = read_config(RUN)
    assert (config["script"], config["script_name"]) == ("baselines/dqn", "my_dqn.py") and config["code"] != [STOCK]
    assert Path("run/script.py").read_bytes() == Path("my_dqn.py").read_bytes()

    assert train_baseline("dqn", "stock", updates=1) == 0
    stock = import_family("dqn")
    for run_directory in (RUN, Path("stock")):
        saved = read_checkpoint(run_directory)
        passes = passes_team_probe(stock.Team, stock.Args(**saved["settings"]), saved["networks"], saved["probe"])
        assert passes == (run_directory != RUN)
    assert evaluate(["run", "--episodes", "2"]) == 1 and "my_dqn.py" in read_error_line(capsys)
    assert evaluate(["run", "--episodes", "2", "--trust-scripts"]) == 0
