"""Studies that train, and the process pool that runs them."""

import fcntl
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from forked_process import ForkedPopen
from sweep_support import train_in_process
from training_support import BATCH, ROOT, SMALL, count_logged_updates, is_same_run, read_weights, train, wait_until

from decentralised_ppo.sweep import cli
from decentralised_ppo.sweep.cli import main
from decentralised_ppo.sweep.local import run_locally
from decentralised_ppo.sweep.pool import Job, Pool

UPDATES = 20
FINISH = """echo '{"status": "finished"}' > "$0/config.json" """


def read_status(run_directory):
    return json.loads((run_directory / "config.json").read_text())["status"]


def list_run_pids(directory):
    """Return the processes whose standard output is a log under `directory`."""
    pids = []
    for link in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            pids += [int(link.name)] * (link / "fd/1").readlink().is_relative_to(directory)
    return pids


@pytest.mark.skipif(sys.platform != "linux", reason="finds the runs in /proc")
@pytest.mark.slow
def test_an_interrupted_study_equals_an_uninterrupted_one(tmp_path, capsys):
    out = tmp_path / "it's a $study"
    flags = ["simple_spread", "--methods", "reco_neg", "--jobs", "1", "--out", str(out), "--seeds", "1"]
    extra = ["--", *SMALL.split(), "--total-timesteps", str(UPDATES * BATCH), "--checkpoint-seconds", "1000"]
    (tmp_path / "a link").symlink_to(ROOT / "scripts/sweep_seeds.sh")

    def start_sweep(*launcher):
        command = [*launcher, *flags, "2", *extra]
        return ForkedPopen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True)

    sweep = start_sweep(tmp_path / "a link")
    wait_until(lambda: any(map(count_logged_updates, out.glob("*/*/seed_1"))), sweep)
    os.killpg(sweep.pid, signal.SIGINT)  # as a terminal does
    assert "Repeat the command" in sweep.communicate()[1] and sweep.returncode == 130
    (first,) = out.glob("*/*/seed_*")
    assert read_status(first) == "interrupted" and not list_run_pids(out)

    saved, sweep = count_logged_updates(first), start_sweep(sys.executable, ROOT / "scripts/sweep.py", "seeds")
    wait_until(lambda: count_logged_updates(first) > saved, sweep)
    sweep.send_signal(signal.SIGSTOP)  # so that both die as in a power cut, with no time to save
    (run_pid,) = list_run_pids(out)
    for pid in (run_pid, sweep.pid):
        os.kill(pid, signal.SIGKILL)
    sweep.communicate()
    assert read_status(first) == "running"

    assert main(["seeds", *flags, "2", *extra]) == 0
    for seed in (1, 2):
        assert train(tmp_path / f"whole{seed}", f"--seed {seed}", UPDATES) == 0
        assert is_same_run(first.with_name(f"seed_{seed}"), tmp_path / f"whole{seed}")
    assert str(out / "code/ppo_decentralised_ram/ppo_decentralised_ram.py") in shlex.split(
        (first / "train.log").read_text().splitlines()[0]
    )
    stderr = capsys.readouterr().err
    assert "2 of 2 runs finished" in stderr and shlex.split(stderr.splitlines()[-1])[-3:] == [
        str(out),
        "--out",
        f"{out}/report",
    ]

    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    assert main(["seeds", *flags, "2", *extra]) == 0
    assert before == {path: path.stat().st_mtime_ns for path in out.rglob("*")}


@pytest.mark.slow
def test_a_failed_run_of_a_custom_env_does_not_stop_the_rest(tmp_path, monkeypatch, capsys):
    shutil.copy(ROOT / "tests/support/toy_envs.py", tmp_path / "my_own_env.py")
    monkeypatch.chdir(tmp_path)
    study = f"seeds my_own_env --methods shannon base --xi 1e38 --seeds 1 --jobs 1 -- {SMALL} --total-timesteps {BATCH}"
    assert main(study.split()) == 1
    base, shannon = sorted(Path.cwd().glob("studies/*/*/*/seed_1"))
    assert (read_status(base), read_status(shannon)) == ("finished", "failed")
    assert f"Failed: {shannon / 'train.log'}\n    exit status 1: error: non-finite" in capsys.readouterr().err


@pytest.mark.slow
def test_stop_at_ends_a_run_and_raising_it_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    study = f"seeds simple_spread --methods reco_neg --seeds 1 --out o -- {SMALL} --total-timesteps {6 * BATCH}"
    monkeypatch.setattr(cli, "run_locally", train_in_process)
    assert main(f"{study} --stop-at {2 * BATCH + 5}".split()) == 0
    (run,) = Path("o").glob("*/*/seed_1")
    assert (read_status(run), count_logged_updates(run)) == ("stopped", 2)
    for stop, finished, updates in [(BATCH, 1, 2), (2 * BATCH, 1, 2), (4 * BATCH, 0, 4), (100 * BATCH, 0, 6)]:
        assert main(f"{study} --stop-at {stop}".split()) == 0
        assert f"1 runs, {finished} finished" in capsys.readouterr().err and count_logged_updates(run) == updates
    assert train(tmp_path / "whole", updates=6) == 0 and is_same_run(run, tmp_path / "whole")


@pytest.mark.slow
def test_each_seed_starts_from_its_own_origin_and_keeps_its_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "run_locally", train_in_process)
    for seed in (5, 6):
        assert train(f"first/{seed}", f"--seed {seed} --stop-at {BATCH}") == 0
    flags = f"-- {SMALL} --total-timesteps {BATCH} --learning-rate 1e-30 --init-from first/{{seed}}"
    assert main(f"seeds simple_spread --methods base --seeds 5 6 --out o {flags}".split()) == 0
    runs = sorted(Path("o").glob("*/*/seed_*"))
    assert len({run.parent for run in runs}) == 1
    for seed, run in zip((5, 6), runs, strict=True):
        assert read_weights(run).allclose(read_weights(Path(f"first/{seed}")))

    assert train("first/5", "--seed 5") == 0  # one origin trains further, and the other is deleted
    shutil.rmtree("first/6")
    capsys.readouterr()
    assert main(f"seeds simple_spread --methods base --seeds 5 6 --out o {flags}".split()) == 0
    assert "2 runs, 2 finished" in capsys.readouterr().err
    assert main(f"seeds simple_spread --methods reco --seeds 5 --out o {flags}".split()) == 0
    assert len({run.parents[1] for run in Path("o").glob("*/*/seed_5")}) == 2


def make_shell_run(run_directory, script):
    return Job(run_directory, ("sh", "-c", script, str(run_directory)), 1)


def test_a_run_that_reaches_its_stop_is_done_and_one_that_falls_short_has_failed(tmp_path, capsys):
    stop = """echo '{"status": "stopped", "stopped_at": 256}' > "$0/config.json" """
    reached, short = (Job(tmp_path / str(end), ("sh", "-c", stop, str(tmp_path / str(end))), end) for end in (256, 512))
    assert run_locally([reached], 1, 1, []) == 0 and "100%, 1 of 1 runs finished" in capsys.readouterr().err
    assert run_locally([short], 1, 1, []) == 1


def test_pool_fills_its_slots_evenly_and_no_further(tmp_path):
    script = (
        f'echo "$CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS" > "$0/variables"; until [ -e "$0/go" ]; do sleep 0.01; done; {FINISH}'
    )
    runs = [make_shell_run(tmp_path / str(index), script) for index in range(6)]
    pool, concurrencies = Pool(runs, concurrency=4, threads=3, gpus=["5", "GPU-x"]), []

    def on_poll(_):  # runs 1 and 3 end first, so their GPU is the free one
        concurrencies.append(len(pool.running))
        for run in runs[1:4:2] if pool.waiting else runs:
            (run.run_directory / "go").touch()

    assert pool.run_all(on_poll) == 0 and not pool.failed and max(concurrencies) == 4
    assert [(run.run_directory / "variables").read_text() for run in runs] == ["5 3\n", "GPU-x 3\n"] * 2 + ["GPU-x 3\n"] * 2


@pytest.mark.parametrize(
    ("gpus", "flags", "expected"),
    [(["0"], (), "--cuda"), (["0"], ("--cuda",), "--cuda"), (["0"], ("--no-cuda",), "--no-cuda"), ([], (), "")],
)
def test_a_run_that_is_assigned_a_gpu_gets_cuda_unless_declined(gpus, flags, expected, tmp_path):
    run = make_shell_run(tmp_path, f'echo "$@" > "$0/flags"; {FINISH}')
    run.command += flags
    assert run_locally([run], 1, 1, gpus) == 0 and (tmp_path / "flags").read_text() == f"{expected}\n"


def test_pool_skips_a_run_while_another_sweep_holds_its_lock(tmp_path):
    held, free = (make_shell_run(tmp_path / name, FINISH) for name in ("held", "free"))
    held.run_directory.mkdir()
    with held.log_path.open("a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)

        def on_poll(_):
            if free.is_finished() and not log.closed:
                assert not held.log_path.read_text()
                log.close()

        Pool([held, free], 2, 1).run_all(on_poll)
    assert held.is_finished()


def test_pool_reports_a_crash_and_kills_its_orphans(tmp_path):
    crash = make_shell_run(tmp_path / "crash", "sleep 1000 & echo last line; kill -9 $$")
    (tmp_path / "file").touch()
    blocked = make_shell_run(tmp_path / "file/run", FINISH)
    pool = Pool([blocked, crash], 1, 1)
    pool.run_all()
    assert "Not a directory" in pool.failed[blocked]
    assert pool.failed[crash].startswith("signal 9") and pool.failed[crash].endswith("last line")
    with crash.log_path.open() as log:
        fcntl.flock(log, fcntl.LOCK_EX)  # would block if `sleep`, which inherited the lock, were still running


@pytest.mark.parametrize("signals, saved", [([signal.SIGTERM], True), ([signal.SIGINT, signal.SIGINT], False)])
def test_pool_waits_for_a_save_unless_ctrl_c_comes_twice(tmp_path, signals, saved):
    on_term = 'sleep 0.2; touch "$0/saved"; exit 143' if saved else ""
    run = make_shell_run(tmp_path, f"""trap '{on_term}' TERM; touch "$0/ready"; while :; do sleep 0.01; done""")
    pool = Pool([run], 1, 1)

    def on_poll(stopping):
        for number in signals if (tmp_path / "ready").exists() and not stopping else []:
            signal.raise_signal(number)

    assert pool.run_all(on_poll) == signals[0]
    assert (tmp_path / "saved").exists() == saved and not pool.running and not pool.failed


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's parent-death signal")
@pytest.mark.slow
def test_runs_save_when_their_launcher_is_killed(tmp_path):
    script = """trap 'touch "$0/saved"; exit' TERM; kill -9 $PPID; for i in $(seq 300); do sleep 0.1; done"""
    code = "import sys; from pathlib import Path; from decentralised_ppo.sweep.pool import Pool, Job\n"
    code += "Pool([Job(Path(sys.argv[-1]), tuple(sys.argv[1:]), 1)], 1, 1).run_all()"
    run = make_shell_run(tmp_path, script)
    assert subprocess.run([sys.executable, "-c", code, *run.command], cwd=ROOT).returncode == -signal.SIGKILL
    with run.log_path.open() as log:
        fcntl.flock(log, fcntl.LOCK_EX)  # waits for the run to end
    assert (tmp_path / "saved").exists()
