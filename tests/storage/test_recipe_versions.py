"""Runs and studies keep the version of the tuned recipe that they began with."""

import json
import shutil
from pathlib import Path

import pytest
from training_support import ROOT, pixel, ram

from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.storage.migrations import RECIPE_VERSION
from decentralised_ppo.training.flags import describe_args

pytest_plugins = ["sweep_fixtures"]
pytestmark = pytest.mark.usefixtures("temporary_cwd")
RELEASE = ROOT / "tests/data/release_0_7_0"
(STUDY,) = json.loads((RELEASE / "commands.json").read_text())["study"]


@pytest.fixture
def old_run():
    shutil.unpack_archive(RELEASE / "study.zip", "study")
    return next(Path("study").absolute().glob("*/base/seed_1"))


@pytest.mark.parametrize("script", [ram, pixel])
def test_version_1_is_the_released_recipe(script):
    released = load_script(ROOT / f"tests/data/release_0_5_1/scripts/{script.__name__}.txt")
    actual = describe_args(script.parse_args(["--recipe", "tuned", "--recipe-version", "1"]))
    assert actual["settings"] == describe_args(released.parse_args(["--recipe", "tuned"]))["settings"]


def test_a_resumed_run_keeps_its_recipe_and_a_new_one_gets_the_latest(old_run):
    argv = ["--env-id", "climbing", *STUDY.partition(" -- ")[2].split()]
    resumed, new = ram.parse_args([*argv, "--run-dir", str(old_run)]), ram.parse_args(argv)
    assert (resumed.learning_rate, resumed.critic_context, resumed.recipe_version) == (2e-3, False, 1)
    assert (new.learning_rate, new.critic_context, new.recipe_version) == (3e-3, True, RECIPE_VERSION)
    assert ram.parse_args(["--recipe", "source", "--recipe-version", "2"]).recipe_version == 1


@pytest.mark.slow
def test_a_study_keeps_its_recipe_with_the_current_code(old_run, plan_runs):
    shutil.rmtree("study/code")
    old, new = (plan_runs(STUDY.replace(" -- ", f" --out {out} -- "), small="")[0] for out in ("study", "new"))
    assert old.run_directory == old_run and "--recipe-version 1" in " ".join(old.command)
    assert new.run_directory.parts[-3] != old_run.parts[-3] and "--recipe-version" not in new.command
    assert json.loads(Path("new/study.json").read_text())["recipe_version"] == RECIPE_VERSION
