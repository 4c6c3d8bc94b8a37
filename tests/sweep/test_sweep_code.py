"""The code that a study keeps."""

import errno
import shutil
import subprocess
from pathlib import Path

import pytest
from sweep_support import WITH_FLAG, edit_file, with_regulariser, write_copy
from training_support import BATCH, ROOT, SMALL, read_error_line

from decentralised_ppo.baselines import dqn
from decentralised_ppo.storage.run_config import read_config
from decentralised_ppo.sweep import code_snapshot
from decentralised_ppo.sweep.cli import main

pytestmark = [pytest.mark.usefixtures("temporary_cwd"), pytest.mark.slow]
pytest_plugins = ["sweep_fixtures"]
MINE = "seeds simple_spread --out o --seeds 1 --methods mine --script"


def test_runs_and_launcher_follow_the_snapshot_of_script_helper_and_package(plan_runs, capsys):
    Path("ideas").mkdir()
    Path("ideas/sizes.py").write_text("XI = 0.5\n")
    write_copy("ideas/mine.py", with_regulariser("sizes.XI"), ("import math\n", "import math\nimport sizes\n"))
    plan_runs(f"{MINE} ideas/mine.py")
    edit_file("ideas/sizes.py", "0.5", "0.25")
    # As if the installed package had since changed this default.
    edit_file("o/code/mine/decentralised_ppo/training/flags.py", "frame_stack: Frames = 4", "frame_stack: Frames = 3")

    study = f"{MINE} ideas/mine.py --grid gamma=0.9 -- {SMALL} --total-timesteps {BATCH}"
    assert main(study.split()) == 0
    assert "sizes.py has changed, and this study keeps to its copy" in capsys.readouterr().err
    (run,) = Path("o").glob("*/*/seed_1")
    config = read_config(run)
    assert (config["settings"]["xi"], config["settings"]["frame_stack"], run.parent.name) == ([0.5, 0.5], 3, "mine_xi=0.5")
    assert main(f"{MINE} ideas/mine.py -- --gamma 2".split()) == 1  # the subprocess's error, in one line after the note
    assert "--gamma" in capsys.readouterr().err.splitlines()[1]
    shutil.rmtree("ideas")
    assert plan_runs(f"{MINE} ideas/mine.py --grid gamma=0.9 -- --total-timesteps {BATCH} --frame-stack 3")[0].is_finished()


def test_scripts_share_a_study_but_never_a_run_directory(plan_runs):
    write_copy("a/mine.py", with_regulariser(0.5))
    write_copy("b/mine.py", with_regulariser(0.25))
    write_copy("moved/mine.py", with_regulariser(0.5))
    write_copy("unchanged.py", ("import math\n", "import math  # only a comment\n"))
    scripts = ["ram", "a/mine.py", "b/mine.py", "moved/mine.py", "o/code/mine/mine.py", "unchanged.py"]
    runs = [plan_runs(f"seeds simple_spread --out o --seeds 1 --methods base --script {script}")[0] for script in scripts]
    stock, a, b, moved, kept, unchanged = (run.run_directory for run in runs)
    assert len({stock, a, b}) == 3 and a == moved == kept and unchanged == stock
    for script, run in zip(scripts[1:], runs[1:]):
        assert Path(run.command[1]).read_bytes() == Path(script).read_bytes() and "/o/code/" in run.command[1]

    edit_file("a/mine.py", "xi=0.5", "xi=0.75")
    shutil.rmtree("o/code/mine")
    assert plan_runs("seeds simple_spread --out o --seeds 1 --methods base --script a/mine.py")[0].run_directory not in (
        stock,
        a,
        b,
    )


def test_a_copy_that_cannot_be_finished_leaves_nothing(plan_runs, monkeypatch, capsys):
    def write_until_disk_full(path, data):
        if path.name == "run.py":
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_bytes(data)

    with monkeypatch.context() as patch:
        patch.setattr(code_snapshot, "write_atomic", write_until_disk_full)
        assert main(f"seeds simple_spread --out o --methods base --seeds 1 -- {SMALL}".split()) == 1
    assert "No space left" in capsys.readouterr().err and not list(Path("o/code").iterdir())
    plan_runs("seeds simple_spread --out o --methods base --seeds 1")
    shutil.rmtree("o/code/ppo_decentralised_ram/decentralised_ppo")
    capsys.readouterr()
    assert main(["seeds", "simple_spread", "--out", "o"]) == 1 and "lost its copy" in read_error_line(capsys)


def test_a_copy_finds_the_env_beside_its_original(plan_runs, tmp_path):
    write_copy("ideas/mine.py", WITH_FLAG)
    shutil.copy(ROOT / "tests/support/toy_envs.py", "ideas/env_beside.py")
    (run,) = plan_runs("seeds env_beside --seeds 1 --methods base --script ideas/mine.py")
    assert run.command[0] == "env" and run.command[1].endswith(str(tmp_path / "ideas"))


def test_a_baseline_runs_from_the_studys_package_even_in_the_checkout(plan_runs, capsys):
    (run,) = plan_runs("seeds simple_reference --out o --seeds 1 --methods MAPPO", small="")
    assert run.run_directory.parent.name == "mappo"
    Path("o/code/baselines/decentralised_ppo/__init__.py").write_text("raise SystemExit(42)")
    assert subprocess.run(run.command, cwd=ROOT).returncode == 42
    assert main(["seeds", "simple_reference", "--out", "o", "--methods", "mappo"]) == 1
    assert "ended with exit status 42" in capsys.readouterr().err


def test_a_copy_of_a_baseline_is_swept_with_its_own_flags(plan_runs):
    shutil.copy(dqn.__file__, "my_dqn.py")
    edit_file("my_dqn.py", '    algorithm: str = "dqn"\n', '    retries: int = 1\n    algorithm: str = "dqn"\n')
    runs = plan_runs("seeds simple_reference --out o --seeds 1 --methods dqn --script my_dqn.py --grid retries=2,3", small="")
    assert len({run.run_directory for run in runs}) == 2
    assert {run.command[1] for run in runs} == {str(Path("o/code/my_dqn/my_dqn.py").absolute())}


def test_a_grid_crosses_a_baselines_flags(dry_run):
    runs = dry_run("tune simple_reference --seeds 1 --methods dqn --grid gamma=0.5,0.6", small="", parse=dqn.parse_args)
    assert [(run.algorithm, run.gamma) for run in runs] == [("DQN", 0.5), ("DQN", 0.6)] and len(
        set(dry_run.run_directories)
    ) == 2


@pytest.mark.parametrize(
    "flags, message",
    [
        ("seeds simple_tag --methods dqn qmix", "needs a cooperative game"),
        ("tune simple_spread --methods mappo", "sweep_seeds.sh"),
        ("seeds simple_spread --methods mappo --xi 1", "only baselines"),
        ("seeds simple_spread --methods base dqn -- --actor-size 8", "dqn: "),
        ("seeds simple_spread --methods dqn --grid actor-size=8", "dqn has no"),
        ("seeds simple_spread --methods dqn -- --algorithm dron", "--methods"),
    ],
)
def test_a_baseline_is_refused_before_anything_is_written(flags, message, capsys, tmp_path):
    assert main(flags.split()) == 1
    assert message in read_error_line(capsys) and not list(tmp_path.iterdir())
