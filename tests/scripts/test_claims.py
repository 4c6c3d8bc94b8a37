"""The scripts behind results/. The sweeps that they call have tests of their own."""

import csv
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from synthetic_runs import write_seeds
from training_support import ROOT, ram


def run_script(name, *arguments, root=ROOT):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "LC_ALL": "C.UTF-8"}
    return subprocess.run([root / "scripts" / name, *arguments], capture_output=True, text=True, env=environment)


def plan_runs(*arguments):
    commands = map(shlex.split, run_script("claims.sh", *arguments, "--dry-run").stdout.splitlines())
    return [ram.parse_args(argv[argv.index("--env-id") : argv.index("--run-dir")]) for argv in commands]


@pytest.mark.slow
def test_the_small_study_is_the_one_that_the_results_describe():
    runs = plan_runs("sizes")
    expected = {(name, -xi, seed) for name in ("shannon", "reco_neg") for xi in (0.01, 0.05, 0.1) for seed in (101, 102, 103)}
    assert {(run.regulariser[0], run.xi[0], run.seed) for run in runs} == expected
    assert {(run.total_timesteps, run.recipe, run.reading) for run in runs} == {(2_000_000, "source", 1)}


@pytest.mark.slow
def test_the_full_study_has_the_dissertations_seeds_and_length():
    runs = plan_runs("--full", "spread")
    assert len(runs) == 6 * 20 and {run.total_timesteps for run in runs} == {25_000_000}


def test_a_mistyped_step_starts_nothing():
    result = run_script("claims.sh", "spraed")
    assert result.returncode == 1 and result.stderr == "error: spraed is not a step; see --help\n"


# Replaces plot_results.py, which takes seconds to start: the report is whatever the test has put in prepared/.
FAKE_REPORT_SCRIPT = "import shutil, sys; shutil.copytree('prepared', sys.argv[3], dirs_exist_ok=True)"
FAKE_EVALUATION_SCRIPT = "import sys; open(sys.argv[sys.argv.index('--out') + 1], 'w').close()"


@pytest.fixture
def checkout(tmp_path):
    """The scripts and the published results, in a temporary directory. Training and evaluation do nothing there."""
    for name in ("scripts", "results"):
        shutil.copytree(ROOT / name, tmp_path / name)
    (tmp_path / "decentralised_ppo").symlink_to(ROOT / "decentralised_ppo")
    (tmp_path / "plot_results.py").write_text(FAKE_REPORT_SCRIPT)
    (tmp_path / "scripts/evaluate.py").write_text(FAKE_EVALUATION_SCRIPT)
    (tmp_path / "scripts/sweep.py").write_text("import sys; print(*sys.argv[1:])")
    for study in ("claims/pong", "baselines"):
        (tmp_path / "studies" / study).mkdir(parents=True)
    return tmp_path


def read_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def prepare_report(root, name, change_rows=list):
    """A report with the files of results/NAME, each with new contents, and its runs under shorter directory names."""
    report, prefix = root / "prepared", "lee_" * (name == "baselines")
    for kind, pattern in (("tables", "*-*.md"), ("figures", "*.png")):
        (report / kind).mkdir(parents=True)
        for path in (root / "results" / name).rglob(pattern):
            (report / kind / (prefix + path.name)).write_text("new")
    (report / "summary.csv").write_text("new")
    with (root / "results" / name / "runs.csv").open(encoding="utf-8") as file:
        paths = [Path(row["folder"]) for row in csv.DictReader(file)]
    rows = [f"finished,env_{path.parts[-3][-8:]}/{path.parts[-2]}/{path.name}" for path in paths]
    (report / "runs.csv").write_text("\n".join(["status,folder", *change_rows(rows)]))
    return report


STUDIES = pytest.mark.parametrize("name, command", [("pong", ["claims.sh", "publish"]), ("baselines", ["baselines_study.sh"])])


@pytest.mark.slow
@STUDIES
def test_a_whole_study_replaces_its_results(name, command, checkout):
    prepare_report(checkout, name)
    names = set(read_tree(checkout / "results"))
    (checkout / "results" / name / "outdated-table.md").write_text("old")
    result = run_script(*command, root=checkout)
    assert result.returncode == 0, result.stderr
    assert set(read_tree(checkout / "results")) == names
    files = [path for path in (checkout / "results" / name).rglob("*.*") if path.name not in ("runs.csv", "README.md")]
    assert {path.read_text() for path in files} == {"new"}


@pytest.mark.slow
def test_a_dry_run_changes_nothing(checkout):
    prepare_report(checkout, "pong")
    before = read_tree(checkout / "results"), read_tree(checkout / "studies")
    result = run_script("claims.sh", "crossplay", "publish", "--dry-run", root=checkout)
    assert (read_tree(checkout / "results"), read_tree(checkout / "studies")) == before
    assert result.returncode == 0 and "publish would rewrite results/pong" in result.stderr


@pytest.mark.slow
@STUDIES
@pytest.mark.parametrize("first_run", ["missing", "unfinished"])
def test_results_of_runs_that_are_not_here_are_kept(name, command, first_run, checkout):
    def change_rows(rows):
        return rows[1:] if first_run == "missing" else [rows[0].replace("finished", "interrupted"), *rows[1:]]

    prepare_report(checkout, name, change_rows)
    result = run_script(*command, root=checkout)
    assert read_tree(checkout / "results") == read_tree(ROOT / "results")
    assert result.returncode == 1 and f"error: results/{name} is left as it is, since 1 of its" in result.stderr


@pytest.mark.slow
@STUDIES
def test_a_failure_half_way_keeps_the_old_results(name, command, checkout):
    shutil.rmtree(prepare_report(checkout, name) / "figures")
    result = run_script(*command, root=checkout)
    assert result.returncode == 1 and re.fullmatch(r"cp: cannot stat '.*/figures/.*\.png': No such file.*\n", result.stderr)
    assert read_tree(checkout / "results") == read_tree(ROOT / "results")


@pytest.mark.slow
def test_a_cross_play_that_was_not_played_here_is_kept(checkout):
    (checkout / "studies/claims/pong").rename(checkout / "studies/claims/simple_spread_v2")
    (prepare_report(checkout, "simple_spread_v2") / "tables/simple_spread_v2-cross-play.md").unlink()
    result = run_script("claims.sh", "publish", root=checkout)
    assert read_tree(checkout / "results") == read_tree(ROOT / "results") and "its cross-play has not" in result.stderr


@pytest.mark.slow
def test_publishing_reads_a_real_report(checkout):
    shutil.copy(ROOT / "plot_results.py", checkout)
    (checkout / "studies/claims/pong").rename(checkout / "studies/claims/finite")
    write_seeds(checkout / "studies/claims/finite/game_0123abcd/base", [1, 2])
    assert "123 of its 123 runs have not ended" in run_script("claims.sh", "publish", root=checkout).stderr
    assert read_tree(checkout / "results") == read_tree(ROOT / "results")


@pytest.mark.slow
def test_the_baselines_study_gives_our_ppo_both_recipes_in_every_env(checkout):
    sweeps = run_script("baselines_study.sh", "--dry-run", root=checkout).stdout.splitlines()
    ppo_sweeps = [sweep for sweep in sweeps if "reco_neg" in sweep]
    assert len(ppo_sweeps) == 4 and [sweep for sweep in sweeps if "--recipe source --reading 1" in sweep] == ppo_sweeps
    assert len({sweep.split()[1] for sweep in sweeps if "--methods base " in sweep and "--recipe tuned" in sweep}) == 4


@pytest.mark.slow
def test_the_small_study_has_reading_1_whichever_release_began_it(checkout):
    (checkout / "studies/claims/pong/study.json").write_text('{"format": 1, "released": false, "edited": false}')
    boxing, pong = run_script("claims.sh", "robin", root=checkout).stdout.splitlines()
    assert "--reading 1" in boxing and "--reading 1" in pong
