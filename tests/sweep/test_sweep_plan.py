"""What a study would run, read from its dry run."""

import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from itertools import product
from math import inf
from pathlib import Path

import cloudpickle
import pytest
from sweep_support import BASE_METHOD, collect_methods, list_agent_methods
from training_support import BATCH, ROOT, read_error_line, train

from decentralised_ppo.sweep import job
from decentralised_ppo.sweep.cli import main
from decentralised_ppo.sweep.job import should_requeue
from decentralised_ppo.sweep.local import divide_cores
from decentralised_ppo.sweep.pool import Job
from decentralised_ppo.sweep.slurm import Cluster, register_job_modules

SIGNS = {"shannon": -1, "ade": -1, "ade_neg": 1, "reco": 1, "reco_neg": -1}
DEFAULTS = {("shannon", -0.001, inf), ("ade", -0.005, inf), ("ade_neg", 0.01, 2), ("reco", 0.001, 20), ("reco_neg", -0.001, 20)}


pytestmark = pytest.mark.usefixtures("temporary_cwd")
pytest_plugins = ["sweep_fixtures"]


@pytest.mark.slow
def test_tuning_is_base_and_the_grid(dry_run, tmp_path):
    runs = dry_run("tune simple_spread --seeds 7 8")
    grid = {(name, -xi, inf) for name in ("shannon", "ade") for xi in (0.001, 0.005, 0.01, 0.05, 0.1, 0.15, 0.2, 0.25)}
    grid |= {(n, SIGNS[n] * xi, k) for n in ("ade_neg", "reco", "reco_neg") for xi in (0.001, 0.01, 0.05, 0.1) for k in (20, 2)}
    assert collect_methods(runs) == grid | {BASE_METHOD}
    assert [run.seed for run in runs] == [7] * 41 + [8] * 41
    assert len({run.run_dir for run in runs}) == 82
    # The parser would add a missing sign, so look at what was printed.
    assert all(float(argv[argv.index("--xi") + 1]) == run.xi[0] for argv, run in zip(dry_run.commands, runs) if run.xi[0])
    assert "41 × 2 = 82 runs" in dry_run.stderr and "B of disk" in dry_run.stderr
    assert "plot_results.py studies/tune_simple_spread --out studies/tune_simple_spread/report" in dry_run.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_ablation_is_five_rows_of_five(dry_run):
    runs = dry_run("ablate simple_spread --seeds 1")
    rows = Counter((run.base_zeta, run.carry_omega, run.entropy_loss, run.shift_logprobs) for run in runs)
    assert rows == dict.fromkeys([(-0.17, 1, 1, 1), (0, 1, 1, 1), (-0.17, 0, 1, 1), (-0.17, 1, 0, 1), (-0.17, 1, 1, 0)], 5)
    assert collect_methods(runs) == DEFAULTS and len({run.run_dir for run in runs}) == 25


@pytest.mark.slow
def test_round_robin_has_both_orders_of_different_methods(dry_run):
    runs = dry_run("round-robin toy_envs --seeds 1")
    expected = [BASE_METHOD, ("shannon", -0.2, inf), ("ade", -0.2, inf), ("ade_neg", 0.05, 20), ("ade_neg", 0.1, 20)]
    expected += [("reco", 0.1, 20), ("reco_neg", -0.1, 20), ("reco_neg", -0.01, 20)]
    assert {list_agent_methods(run) for run in runs} == {(a, b) for a in expected for b in expected if a[0] != b[0]}
    assert len(runs) == len({run.run_dir for run in runs}) == 52


@pytest.mark.slow
def test_seed_sweep_has_the_defaults_and_the_dissertations_seed_count(dry_run):
    runs = dry_run("seeds simple_spread")
    assert collect_methods(runs) == DEFAULTS | {BASE_METHOD} and len(runs) == 120
    assert [run.seed for run in dry_run("seeds toy_envs --methods base")] == list(range(1, 11))


@pytest.mark.slow
def test_a_method_can_have_its_own_xi(dry_run):
    runs = dry_run("round-robin toy_envs --seeds 1 --methods base shannon RECO(neg)=0.1")
    assert collect_methods(runs) == {BASE_METHOD, ("shannon", -0.2, inf), ("reco_neg", -0.1, 20)} and len(runs) == 6


@pytest.mark.slow
def test_xi_and_kappa_replace_the_studys_grid(dry_run):
    runs = dry_run("tune simple_spread --seeds 1 1 --methods base Shannon RECO(neg) --xi 1e-5 -0.00001 0.3 --kappa 5 inf")
    clipped = {("reco_neg", xi, kappa) for xi in (-1e-5, -0.3) for kappa in (5, inf)}
    assert collect_methods(runs) == {BASE_METHOD, ("shannon", -1e-5, inf), ("shannon", -0.3, inf)} | clipped and len(runs) == 7


@pytest.mark.slow
def test_a_grid_crosses_any_flags_with_the_methods(dry_run):
    grid = "learning-rate=1e-3,3e-4,0.001 anneal_lr=true,False clip-rewards=false target-kl=none,0.02 xi=0.1,0.2"
    runs = dry_run(f"seeds simple_spread --seeds 1 --methods base reco --grid {grid}")
    actual = [(run.learning_rate, run.anneal_lr, run.clip_rewards, run.target_kl, run.xi[0]) for run in runs]
    assert Counter(actual) == Counter(product([1e-3, 3e-4], [True, False], [False], [None, 0.02], [0, 0.1, 0.2]))
    assert len({run.run_dir for run in runs}) == 24 and "24 × 1 = 24 runs" in dry_run.stderr


@pytest.mark.slow
def test_a_grid_may_change_the_env_and_leaves_base_unablated(dry_run):
    env_grid = 'env-kwargs=N=2,{"N":3,"max_cycles":5}'
    runs = dry_run(f"seeds simple_spread --seeds 1 --methods base reco --grid {env_grid} base-zeta=0,0.5")
    actual = [(run.env_kwargs, run.regulariser[0], run.base_zeta) for run in runs]
    rows = [("base", -0.17), ("reco", 0), ("reco", 0.5)]
    assert actual == [(env_kwargs, *row) for env_kwargs in ({"N": 2}, {"N": 3, "max_cycles": 5}) for row in rows]


@pytest.mark.slow
def test_a_directory_names_only_what_sets_it_apart(dry_run):
    (run,) = dry_run("seeds simple_spread --seeds 1 --methods base --out o -- --gamma 0.9")
    assert re.fullmatch(r"simple_spread_\w{8}/base/seed_1", os.path.relpath(run.run_dir, "o"))
    runs = dry_run("seeds simple_spread --seeds 1 --methods base --out o --grid gamma=0.9,0.8")
    assert Path(runs[0].run_dir).parts[-3] == f"gamma=0.9_{Path(run.run_dir).parts[-3][-8:]}"
    Path(run.run_dir).mkdir(parents=True)
    assert dry_run("seeds simple_spread --seeds 1 --methods base --out o --grid gamma=0.9,0.8")[0].run_dir == run.run_dir


def test_printed_commands_quote_their_paths(dry_run):
    dry_run("seeds simple_spread --seeds 1 --methods base --out", "it's $mine")
    curves, report = (shlex.split(line.partition(": ")[2]) for line in dry_run.stderr.splitlines()[-2:])
    assert curves == ["tensorboard", "--logdir", os.path.relpath(dry_run.run_directories[0].parents[1])]
    assert report[2:] == ["it's $mine", "--out", "it's $mine/report"]


@pytest.mark.slow
def test_directories_follow_settings_and_nothing_else(dry_run):
    def get_run_directory(extra, env_id="simple_spread"):
        return dry_run(f"seeds {env_id} --out o --seeds 1 --methods reco -- {extra}")[0].run_dir

    same = {
        get_run_directory("--gamma 0.99"),
        get_run_directory("--threads 1 --exp-name x --total-timesteps 25e6", "simple_spread_v4"),
    }
    assert len(same) == 1
    changes = ["--gamma 0.9", "--gamma 0.91", "--no-carry-omega", "--base-zeta 0.3", "--base-zeta -0.3", "--vf-coef 1"]
    assert len(same | set(map(get_run_directory, changes))) == 1 + len(changes)


@pytest.mark.parametrize(
    "env_id, extra, script",
    [
        ("toy_envs:Screen", "", "pixel"),
        ("toy_envs", "", "ram"),
        pytest.param("pong --script pixel", "--frame-skip 1", "pixel", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_the_script_suits_the_env(dry_run, env_id, extra, script):
    dry_run(f"seeds {env_id} --seeds 1 --methods base -- {extra}")
    assert Path(dry_run.commands[0][1]).name == f"ppo_decentralised_{script}.py"


def test_an_env_in_the_checkout_is_found_by_the_copy(dry_run):
    dry_run("seeds tests.support.toy_envs --seeds 1 --methods base")
    assert dry_run.commands[0][0] == "env" and dry_run.commands[0][1].endswith(str(ROOT))


@pytest.mark.parametrize(
    "flags, message",
    [
        ("tune simple_sprd", "simple_spread"),
        ("tune simple_spread --gamma 0.9", "after --"),
        ("tune simple_spread -- --gamma 2", "--gamma"),
        ("tune simple_spread -- 5", "a training flag"),
        ("tune simple_spread -- --run_dir=x", "--out"),
        ("tune simple_spread -- --env-kwargs nonsense=1", "nonsense"),
        ("tune simple_spread --methods base --seeds 1 -1", "--seed"),
        ("tune simple_spread --seeds", "at least one"),
        ("tune simple_spread -- --print-config", "--dry-run"),
        ("tune simple_spread --jobs 0", "--jobs"),
        ("tune simple_spread --methods rico", "rico"),
        ("tune simple_spread --xi -0.1", "ade_neg"),
        ("tune simple_spread --xi nan", "finite"),
        ("tune simple_spread --methods ade --kappa 2", "--kappa"),
        ("tune simple_spread --script pixel", "ppo_decentralised_ram"),
        ("tune simple_spread --out /dev/null/x", "not a directory"),
        ("tune simple_spread --partition gpu", "--slurm"),
        ("tune simple_spread --slurm --dry-run --sbatch array=1-3", "array"),
        ("tune simple_spread --methods base --slurm --dry-run --cpus 2 --runs-per-job 3", "--cpus"),
        ("seeds simple_spread --grid", "at least one"),
        ("seeds simple_spread --grid gamma", "NAME=VALUE"),
        ("seeds simple_spread --grid gamma=0.9, 0.8", "no spaces"),
        ("seeds simple_spread --grid gamma=0.9 gamma=0.8", "twice"),
        ("seeds simple_spread --grid gamma=0.9 --grid vf-coef=1", "once"),
        ("seeds simple_spread --grid gamma=0.9,2", "--gamma"),
        ("seeds simple_spread --grid gama=0.9", "--gama"),
        ("seeds simple_spread --grid threads=1,2", "what is learned"),
        ("seeds simple_spread --grid seed=1,2", "--seeds"),
        ("seeds simple_spread --grid gamma=0.9 -- --gamma 0.8", "both"),
        ("seeds simple_spread --script mine.py", "mine.py"),
        ("seeds simple_spread --best-by even", "--best-from"),
        ("seeds simple_spread -- --stop-at 5", "--stop-at"),
        ("seeds simple_spread -- --init-from nowhere/{seed}", "nowhere/1"),
        ("ablate simple_spread -- --no-entropy-loss", "--no-entropy-loss"),
        ("ablate simple_spread --best-from nowhere", "nowhere"),
        ("ablate simple_spread --best-from . --out inner", "outside"),
        ("ablate simple_spread --best-from x --xi 1", "--xi"),
        ("round-robin simple_spread --methods reco_neg", "two or more"),
        ("round-robin toy_envs:Ragged", "two agents"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(flags, message, capsys, tmp_path):
    assert main(flags.split()) == 1
    assert message in read_error_line(capsys)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flags", ["", "--snapshots 40 --stop-at 5120"])
@pytest.mark.slow
def test_disk_estimate_is_near_a_real_run(dry_run, tmp_path, flags):
    assert train(tmp_path / "run", flags, updates=80) == 0
    actual_bytes = sum(path.stat().st_size for path in (tmp_path / "run").rglob("*") if path.is_file())
    dry_run(f"seeds simple_spread --seeds 1 --methods reco_neg -- --total-timesteps {80 * BATCH} {flags}")
    count, unit = re.search(r"Expect about ([\d.]+)(\w)B", dry_run.stderr).groups()
    assert float(count) * {"k": 1e3, "M": 1e6}[unit] == pytest.approx(actual_bytes, rel=0.25)


@pytest.mark.parametrize(
    "runs, cores, gpus, jobs, threads, expected",
    [
        (100, 8, 0, None, None, (8, 1)),
        (3, 8, 0, None, None, (3, 2)),
        (100, 8, 0, None, 3, (2, 3)),
        (100, 8, 0, 50, None, (8, 1)),
        (100, 8, 2, None, None, (2, 4)),
        (100, 8, 2, 4, None, (4, 2)),
        (100, 2, 4, None, None, (2, 1)),
    ],
)
def test_cores_are_shared_without_oversubscribing(runs, cores, gpus, jobs, threads, expected):
    assert divide_cores(runs, cores, gpus, jobs, threads) == expected


@pytest.mark.slow
def test_slurm_jobs_use_a_gpu_exactly_when_they_ask_for_one(capsys):
    for flags, device in [("", "--no-cuda"), ("--gpus 1", "--cuda"), ("--sbatch gres=gpu:a100:1", "--cuda")]:
        study = "seeds simple_spread --seeds 1 --methods base --slurm --dry-run --cpus 6 --runs-per-job 3"
        assert main(f"{study} {flags} -- --actor-size 8".split()) == 0
        assert f" {device} --threads 2 " in capsys.readouterr().out


def test_default_memory_gives_way_to_the_users():
    assert Cluster(runs_per_job=3).get_options()["mem"] == "12G"
    assert "mem" not in Cluster(sbatch=("mem-per-cpu=1G",)).get_options()


@pytest.mark.parametrize(
    "state, preempted, advanced, expected",
    [
        ("RUNNING", "None", True, True),  # near its time limit
        ("RUNNING", "None", False, False),  # would be requeued for ever
        ("COMPLETING", "None", True, False),  # cancelled
        ("COMPLETING", "2026-01-02T03:04:05", False, True),
    ],
)
def test_which_stopped_jobs_are_requeued(state, preempted, advanced, expected):
    shown = f"JobState={state} Reason=None\n   PreemptEligibleTime=2026-01-02T03:00:00 PreemptTime={preempted}"
    assert should_requeue(shown, advanced) == expected


@pytest.mark.slow
def test_a_job_inherits_nothing_of_the_job_that_submits_it(monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    fake_programs = {"sbatch": "env > inherited; echo Submitted batch job 8", "scontrol": "echo MaxArraySize = 9"}
    for name in ("sbatch", "scontrol", "squeue", "srun"):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{fake_programs.get(name, '')}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    outer = {"SLURM_JOB_ID": "7", "SLURM_CPU_BIND": "mask_cpu:0x4", "SLURM_MEM_PER_CPU": "1", "SRUN_DEBUG": "3", "PMI_FD": "5"}
    site = {"SLURM_CONF": str(tmp_path / "slurm.conf"), "SBATCH_ACCOUNT": "lab"}
    for name, value in (outer | site).items():
        monkeypatch.setenv(name, value)
    assert main(["seeds", "simple_spread", "--methods", "base", "--seeds", "1", "--slurm"]) == 0
    inherited = dict(line.partition("=")[::2] for line in Path("inherited").read_text().splitlines())
    assert {name: inherited[name] for name in outer | site if name in inherited} == site
    assert outer.items() <= os.environ.items()


@pytest.mark.slow
def test_a_job_needs_no_copy_of_the_package(tmp_path):
    register_job_modules()
    done = Job(tmp_path, ("sh", "-c", """echo '{"status": "finished"}' > config.json"""), 1)
    code = "import pickle, sys; sys.modules['decentralised_ppo'] = None\n"
    code += "train, *rest = pickle.load(sys.stdin.buffer); train(*rest)"
    subprocess.run(
        [sys.executable, "-c", code], input=cloudpickle.dumps([job.train_runs, [done], 1, str(tmp_path)]), check=True
    )
    assert done.is_finished()
