"""Installation from a wheel, from a git URL and with setup.sh. Nothing is downloaded."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv

import pytest
from case_selection import mark_exhaustive
from mps_fakes import write_program
from training_support import BATCH, ROOT, count_logged_updates, make_argv

ENV_WITHOUT_PYTHONPATH = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run_command(*command, cwd):
    result = subprocess.run([*map(str, command)], cwd=cwd, env=ENV_WITHOUT_PYTHONPATH, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", *mark_exhaustive("git")])
def test_an_installed_package_trains_a_copied_script_and_sweeps_a_baseline(source, tmp_path):
    checkout, environment = tmp_path / "checkout", tmp_path / "environment"
    shutil.copytree(ROOT / "decentralised_ppo", checkout / "decentralised_ppo", ignore=shutil.ignore_patterns("__pycache__"))
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md"]:
        shutil.copy(path, checkout)
    if source == "wheel":
        run_command(
            sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", checkout, cwd=tmp_path
        )
        (target,) = tmp_path.glob("*.whl")
        shutil.rmtree(checkout)
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run_command(*git, *command, cwd=checkout)
        target = f"git+file://{checkout}"

    # The new environment borrows this one's dependencies, but not its link to the checkout, which is a .pth file.
    venv.create(environment)
    (site,) = environment.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed", "--no-compile", target]
    run_command(environment / "bin/python", "-m", "pip", *install, cwd=tmp_path)
    commands = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert all((environment / "bin" / command).exists() for command in commands)

    (work_directory := tmp_path / "empty").mkdir()
    shutil.copy(site / "ppo_decentralised_ram.py", work_directory / "mine.py")
    output = run_command(
        environment / "bin/python", "mine.py", *make_argv(f"--total-timesteps {2 * BATCH}"), cwd=work_directory
    )
    (run_directory,) = (work_directory / "runs").iterdir()
    assert count_logged_updates(run_directory) == 2
    assert re.search(r"256 of 256 timesteps, team return .* timesteps/s, .* left", output)
    assert json.loads((run_directory / "config.json").read_text())["code"] == ["stock-1"]

    sweep_flags = "seeds lee_simple_reference --methods ppo --seeds 1 --out study -- --total-timesteps 200"
    run_command(environment / "bin/ppo-sweep", *sweep_flags.split(), cwd=work_directory)
    (config_path,) = work_directory.glob("study/*/ppo/seed_1/config.json")
    config = json.loads(config_path.read_text())
    assert (config["script"], config["code"], config["status"]) == ("baselines/mappo", ["stock-1"], "finished")
    assert count_logged_updates(config_path.parent) == 2

    if source == "wheel":  # both sources install the same files
        run_command(environment / "bin/ppo-evaluate", "runs", "study", "--episodes", "4", cwd=work_directory)
        run_command(environment / "bin/ppo-plot-results", "study", "--out", "report", cwd=work_directory)
        assert (work_directory / "report/report.html").exists() and (site / "ppo_decentralised_pixel.py").exists()


def run_setup(directory, programs, *arguments):
    """Run a copy of setup.sh on a .venv whose `programs` are shell commands."""
    for name in ("scripts", ".venv/bin"):
        (directory / name).mkdir(parents=True)
    for name in ("scripts/setup.sh", ".python-version"):
        shutil.copy(ROOT / name, directory / name)
    for name, line in programs.items():
        write_program(directory / ".venv/bin" / name, line)
    env = {"PATH": os.environ["PATH"]}
    return subprocess.run([directory / "scripts/setup.sh", *arguments], capture_output=True, text=True, env=env)


def test_setup_names_an_environment_of_an_older_python_and_leaves_it(tmp_path):
    result = run_setup(tmp_path, {"python": "echo Python 3.11.7", "pip": "touch installed", "uv": "touch installed"})
    assert result.returncode == 1 and "was not made with Python 3.14; delete" in result.stderr
    assert (tmp_path / ".venv/bin/pip").exists() and not (tmp_path / "installed").exists()


@pytest.mark.slow
def test_setup_gives_uv_the_index_settings_of_pip(tmp_path):
    (tmp_path / "pip.conf").write_text(
        "[global]\nindex-url = file:///old\nno-index = true\nfind-links =\n  /first\n  /second\n"
    )
    pip = f'PIP_CONFIG_FILE="$PWD/pip.conf" PIP_INDEX_URL=file:///new exec "{sys.executable}" -m pip "$@"'
    uv = 'echo "$UV_INDEX_URL $UV_FIND_LINKS $*"'
    result = run_setup(tmp_path, {"python": "echo Python 3.14.0", "pip": pip, "uv": uv}, "six")
    expected = "file:///new /first,/second pip install --quiet --python .venv --no-index -r requirements.txt six"
    assert result.stdout.splitlines()[-1] == expected, result.stderr
