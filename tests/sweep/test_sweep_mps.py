"""The launcher's --mps, against fakes for NVIDIA's programs and for CUDA."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from mps_fakes import UUIDS, install_gpus, install_slurm
from sweep_support import with_regulariser, write_copy
from training_support import BATCH, SMALL, is_same_run, read_error_line, train

from decentralised_ppo.sweep import cli, gpu_memory, mps
from decentralised_ppo.sweep.overlap import MpsPool
from decentralised_ppo.sweep.pool import Job
from decentralised_ppo.sweep.remote import ForkServers

pytest_plugins = ["sweep_fixtures"]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="MPS is for Linux")]

mark_exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)
A, B, C = UUIDS
FINISH = """echo '{"status": "finished"}' > "$0/config.json" """
# Records the GPU that it is given, and the one that its daemon serves.
RECORD_GPUS = f'echo $CUDA_VISIBLE_DEVICES $(cat "${{CUDA_MPS_PIPE_DIRECTORY:-$MACHINE/site}}/control") > "$0/gpus"; {FINISH}'
SAVE_ON_SIGTERM = (
    """trap 'sleep 0.2; echo saved >> "$MACHINE/events"; exit 143' TERM; touch "$0/ready"; while :; do sleep 0.02; done"""
)


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpu_memory, "POLL_SECONDS", 0)
    install_gpus(tmp_path / "machine", monkeypatch)
    yield tmp_path / "machine"
    wait_until(lambda: not list_live_daemons())


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_events():
    return Path(os.environ["MACHINE"], "events").read_text().splitlines()


def list_live_daemons():
    return [pid for pid in Path(os.environ["MACHINE"], "daemons").read_text().split() if Path("/proc", pid).exists()]


def make_shell_runs(count, script, kind=""):
    directories = [Path(f"run{kind}{index}").absolute() for index in range(count)]
    return [Job(path, ("sh", "-c", script, str(path)), 10**6, kind) for path in directories]


def read_recorded_gpus(runs):
    return [(run.run_directory / "gpus").read_text().split() for run in runs]


def make_allocating_runs(mib, count, kind=""):
    """Return runs that allocate `mib` after a delay, and train until the file `go` exists."""
    memory = '"$MACHINE/$CUDA_VISIBLE_DEVICES/$$"'
    step = 'i=$((i + 1)); echo "$i,0" >> "$0/updates.csv"; sleep 0.05'
    return make_shell_runs(
        count, f"sleep 0.2; echo {mib} > {memory}; until [ -e go ]; do {step}; done; rm {memory}; {FINISH}", kind
    )


def measure_peak_concurrency(pool, stable_polls=8):
    """Return the peak concurrency. The runs end once all started ones have trained for `stable_polls` with no new start."""
    counts, concurrencies = [], []

    def on_poll(_):
        concurrencies.append(len(pool.running))
        if all(run.read_timestep() for run in pool.running):
            counts.append(len(pool.running))
        if not pool.waiting or counts[-stable_polls:] == counts[-1:] * stable_polls != []:
            Path("go").touch()

    assert pool.run_all(on_poll) == 0 and not pool.failed
    return max(concurrencies)


def test_each_gpu_gets_a_private_daemon_and_a_name_that_is_not_renumbered(capsys):
    runs = make_shell_runs(
        4, f'echo "$CUDA_MPS_PIPE_DIRECTORY" > "$0/pipe"; stat -c %a "$CUDA_MPS_LOG_DIRECTORY" > "$0/mode"; {RECORD_GPUS}'
    )
    MpsPool(runs, 4, 1, ["2", "0"], check_memory=False).run_all()
    assert read_recorded_gpus(runs) == [[C, C], [A, A]] * 2
    assert read_events() == [f"start {C}", f"start {A}", "quit", "quit"] and not list_live_daemons()
    pipes = {Path((run.run_directory / "pipe").read_text().strip()) for run in runs}
    assert (
        len(pipes) == 2 and not any(pipe.exists() for pipe in pipes) and (runs[0].run_directory / "mode").read_text() == "700\n"
    )
    assert capsys.readouterr().out == "On GPU 2, 0, runs overlap under MPS, with a daemon of this sweep's own.\n"


def test_a_daemon_that_is_already_running_is_used_and_left_alone(machine, capsys):
    (machine / "site/control").write_text(f"{B} {C}\n")
    MpsPool(runs := make_shell_runs(2, RECORD_GPUS), 2, 1, ["1"]).run_all()
    assert read_recorded_gpus(runs) == [[C, B, C]] * 2 and not read_events() and "already running" in capsys.readouterr().out


def test_no_daemon_starts_if_no_gpu_is_shared():
    MpsPool(runs := make_shell_runs(2, RECORD_GPUS), 8, 1, ["0", "1"]).run_all()
    assert read_recorded_gpus(runs) == [["0"], ["1"]] and not read_events()


@pytest.mark.parametrize(
    "fault, cause",
    [("missing", "not on the PATH"), ("daemon", "Failed to bind"), ("server", "CUDA error 805"), ("unreachable", "no server")],
)
def test_without_mps_there_is_one_line_and_the_runs_take_turns(fault, cause, monkeypatch, capsys):
    monkeypatch.setenv("FAULT", fault)
    if fault == "missing":
        monkeypatch.setattr(mps, "CONTROL", "no-such-control")
    MpsPool(runs := make_shell_runs(3, RECORD_GPUS), 3, 1, ["1", "2"], check_memory=False).run_all()
    (line,) = capsys.readouterr().out.splitlines()
    assert (
        "take turns" in line and cause in line and read_recorded_gpus(runs) == [["1"], ["2"], ["1"]] and not list_live_daemons()
    )


@pytest.mark.parametrize("exit_cause", ["SIGINT", "SIGKILL", "error", *map(mark_exhaustive, ["SIGTERM", "SIGHUP", "SIGUSR2"])])
def test_the_daemon_ends_after_its_clients_have_saved(exit_cause):
    code = f"""
import os, signal, sys
from pathlib import Path
from decentralised_ppo.sweep.overlap import MpsPool, Job
signal.signal(signal.SIGHUP, signal.SIG_DFL)
def on_poll(stopping):
    if not stopping and all(Path(name, "ready").exists() for name in "ab"):
        os.killpg(0, signal.{exit_cause})  # there is no signal.error
MpsPool([Job(Path(name), ("sh", "-c", sys.argv[1], name), 1) for name in "ab"], 2, 1, ["0"], False).run_all(on_poll)
"""
    status = subprocess.run([sys.executable, "-c", code, SAVE_ON_SIGTERM], start_new_session=True).returncode
    assert status == {"SIGKILL": -signal.SIGKILL, "error": 1}.get(exit_cause, 0)
    wait_until(lambda: exit_cause != "SIGKILL" or not list_live_daemons())
    assert read_events() == [f"start {A}", "saved", "saved", "quit"] and not list_live_daemons()


def test_a_daemon_that_will_not_quit_is_killed(monkeypatch):
    monkeypatch.setenv("FAULT", "ignores_quit")
    monkeypatch.setattr(mps, "SUPERVISOR", mps.SUPERVISOR.replace("daemon.wait(timeout)", "daemon.wait(0.1)"))
    MpsPool(make_shell_runs(2, RECORD_GPUS), 2, 1, ["0"], check_memory=False).run_all()
    assert read_events() == [f"start {A}", "quit"] and not list_live_daemons()


@pytest.mark.parametrize(
    "used_mib, check_memory, expected",
    [mark_exhaustive(0, True, 3), (3000, True, 2), mark_exhaustive(9000, True, 1), (3000, False, 4)],
)
def test_as_many_runs_start_as_leave_memory_to_spare_unless_jobs_is_given(used_mib, check_memory, expected, machine):
    (machine / A / "another user").write_text(f"{used_mib}\n")
    assert measure_peak_concurrency(MpsPool(make_allocating_runs(2200, 4), 4, 1, ["0"], check_memory)) == expected


def test_each_kind_of_run_is_measured_separately():
    pool = MpsPool(make_allocating_runs(600, 1, "small") + make_allocating_runs(4500, 2, "large"), 3, 1, ["0"])
    assert measure_peak_concurrency(pool) == 2 and pool.mib_by_kind == {"small": 600, "large": 4500}


def test_a_run_that_fails_at_once_is_not_used_as_a_measurement():
    pool = MpsPool(make_shell_runs(2, "exit 1"), 2, 1, ["0"])
    assert pool.run_all() == 0 and len(pool.failed) == 2 and not pool.mib_by_kind


def test_a_gpu_takes_no_more_clients_than_its_server_can(monkeypatch):
    assert mps.identify_gpu("1") == (B, 48)
    monkeypatch.setenv("GENERATION", "6")
    assert mps.identify_gpu("1") == (B, 16)
    monkeypatch.setattr(mps, "MAX_CLIENTS_BEFORE_VOLTA", 2)
    assert measure_peak_concurrency(MpsPool(make_allocating_runs(1, 3), 3, 1, ["0"])) == 2


@pytest.mark.parametrize(
    "fault, mode, message", [("memory", "Default", "cannot be read"), ("daemon", "Exclusive_Process", "turns")]
)
def test_a_gpu_that_cannot_safely_be_shared_gets_one_run(fault, mode, message, monkeypatch, capsys):
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.setenv("COMPUTE_MODE", mode)
    assert measure_peak_concurrency(MpsPool(make_allocating_runs(1, 2), 2, 1, [A])) == 1 and message in capsys.readouterr().out


def test_runs_are_of_one_kind_unless_their_sizes_differ(plan_runs):
    runs = plan_runs("seeds simple_spread --seeds 1 2 --methods base reco --grid gamma=0.5,0.9 frame-stack=1,2")
    kinds = {(run.kind, run.command[run.command.index("--frame-stack") + 1]) for run in runs}
    assert len(runs) == 16 and len(kinds) == len(dict(kinds)) == 2


def test_a_copys_runs_give_the_results_that_they_would_alone(monkeypatch, capsys):
    write_copy("mine.py", with_regulariser(0.5))
    monkeypatch.setattr(cli, "list_gpu_names", lambda _: ["0"])
    fork_run = ForkServers.fork_run  # the fake GPU cannot compute, so the runs' last flag, --cuda, is replaced
    monkeypatch.setattr(ForkServers, "fork_run", lambda self, argv, *rest: fork_run(self, [*argv[:-1], "--no-cuda"], *rest))
    monkeypatch.setattr(cli, "count_usable_cores", lambda: 2)
    small = SMALL.replace("--no-cuda", "")
    study = f"seeds simple_spread --mps --script mine.py --methods reco_neg --seeds 1 2 --out o -- {small}"
    assert cli.main([*study.split(), "--total-timesteps", str(3 * BATCH)]) == 0
    assert "Training up to 2 at a time" in capsys.readouterr().err and read_events() == [f"start {A}", "quit"]
    (run,) = Path("o").glob("*/*/seed_2")
    assert (run / "train.log").read_text().splitlines()[0].endswith(" --cuda")
    assert train(Path("alone"), "--seed 2", 3) == 0 and is_same_run(run, Path("alone"))


@pytest.mark.parametrize("flags, cpus, jobs", [("", 4, 2), ("--gpus 2", 8, 1), ("--cpus 3", 3, 3), ("--runs-per-job 1", 1, 8)])
def test_slurm_jobs_are_packed(flags, cpus, jobs, machine, monkeypatch):
    install_slurm(machine / "bin", monkeypatch)
    study = f"seeds simple_spread --methods base reco --seeds 1 2 3 4 --out o --slurm --mps --gpus 1 {flags}"
    assert cli.main(study.split()) == 0
    assert (
        f"--cpus-per-task={cpus}\n" in Path("submitted").read_text() and f"--mem={4 * cpus}G" in Path("submitted").read_text()
    )
    assert len(list(Path("o/slurm").glob("*_submitted.pkl"))) == jobs and not read_events()
    if flags:
        return
    # The job's own pickle, on a node that lacks the package, with quick fakes for its runs.
    code = """
import pickle, sys
sys.modules["decentralised_ppo"] = None
job = pickle.load(open("o/slurm/8_0_submitted.pkl", "rb"))
for run in job.args[0]:
    run.command = ("sh", "-c", sys.argv[1], str(run.run_directory))
job.result()
"""
    subprocess.run([sys.executable, "-c", code, RECORD_GPUS], env=os.environ | {"CUDA_VISIBLE_DEVICES": "1"}, check=True)
    assert [path.read_text().split() for path in Path("o").glob("*/*/*/gpus")] == [[B, B]] * 4
    assert read_events() == [f"start {B}", "quit"]


def test_mps_without_a_gpu(dry_run, capsys):
    assert cli.main(["seeds", "simple_spread", "--mps", "--slurm", "--dry-run"]) == 1 and "--gpus 1" in read_error_line(capsys)
    dry_run("seeds simple_spread --mps --methods base --seeds 1 -- --no-cuda")
    assert "--mps does nothing" in dry_run.stderr
