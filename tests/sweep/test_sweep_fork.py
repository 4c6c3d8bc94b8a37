"""A forked run behaves as one that its command started. A stub of the package spares these tests the import of torch."""

import fcntl
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from training_support import ROOT

from decentralised_ppo.errors import Stop
from decentralised_ppo.sweep.local import run_locally
from decentralised_ppo.sweep.pool import Connection, Job, Pool
from decentralised_ppo.sweep.remote import ForkServers, is_preload_safe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="runs are forked only on Linux")

PRELUDE = """
import atexit, json, os, signal, sys, time
from pathlib import Path
from decentralised_ppo import training
run_directory = Path(sys.argv[1])
def finish():
    (run_directory / "config.json").write_text('{"status": "finished"}')
"""
REPORT = """
import helper
variables = {name: os.getenv(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "PIPE", "PYTHONPATH")}
process = [os.getcwd(), os.getsid(0) == os.getpid(), sys.stdin.read(), len(os.listdir("/proc/self/fd"))]
signals = [str(signal.getsignal(signal.SIGINT)), list(signal.pthread_sigmask(signal.SIG_BLOCK, []))]
names = [__name__, __file__, sys.argv[0], sys.argv[2:], training.__file__, helper.__file__]
unclosed_file = open(run_directory / "report", "w")
json.dump([training.PID != os.getpid(), variables, process, signals, names], unclosed_file)
print("out"), print("error", file=sys.stderr)
atexit.register(finish)
"""


@pytest.fixture
def make_run(tmp_path):
    (tmp_path / "decentralised_ppo").mkdir()
    for name in ("decentralised_ppo/__init__", "decentralised_ppo/gru", "helper", "tensorboard", "typeguard"):
        (tmp_path / f"{name}.py").touch()
    (tmp_path / "decentralised_ppo/training.py").write_text("import os\nPID = os.getpid()\n")

    def make(name, code):
        (script := tmp_path / f"{name}.py").write_text(PRELUDE + code)
        return Job(tmp_path / name, (sys.executable, str(script), str(tmp_path / name)), 1)

    return make


@pytest.mark.slow
def test_a_forked_run_sees_what_a_new_interpreter_does(make_run, tmp_path):
    run, reports = make_run("run", REPORT), []
    run.command = ("env", "PYTHONPATH=elsewhere", *run.command)
    for is_forked in (False, True):
        pool = Pool([run], 1, 3, ["5"])
        with ForkServers(pool.environment) as servers, (tmp_path / "pipe").open("w") as pipe:
            pool.get_connection = lambda gpu: Connection({"CUDA_VISIBLE_DEVICES": gpu, "PIPE": "mps"}, (pipe.fileno(),))
            pool.fork_run = servers.fork_run if is_forked else pool.fork_run
            assert pool.run_all() == 0 and not pool.failed
        was_preloaded, *report = json.loads((run.run_directory / "report").read_text())
        assert was_preloaded == is_forked
        reports.append([*report, run.log_path.read_text()])
        for name in ("config.json", "train.log"):
            (run.run_directory / name).unlink()
    assert reports[0] == reports[1] and list(reports[1][0].values()) == ["5", "3", "mps", "elsewhere"]


@pytest.mark.slow
def test_failures_keep_their_status_and_last_line(make_run, capsys):
    codes = {"raises": "raise ValueError('bad')", "exits": "print('bye'); sys.exit(7)", "dies": "os.kill(os.getpid(), 9)"}
    runs = [make_run(name, code) for name, code in (codes | {"finishes": "finish()"}).items()]
    assert run_locally(runs, 4, 1, []) == 1 and runs[-1].is_finished()
    stderr = capsys.readouterr().err
    assert all(cause in stderr for cause in ("exit status 1: ValueError: bad", "exit status 7: bye", "signal 9"))


SAVE_ON_SIGTERM = """
signal.signal(signal.SIGTERM, lambda *_: sys.exit((run_directory / "saved").touch()))
{}
time.sleep(60)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("signal_number", "expected_status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_run_saves_when_its_launcher_is_stopped_or_killed(make_run, signal_number, expected_status):
    # A scheduler sends SIGTERM to every process, the server among them.
    run = make_run("run", SAVE_ON_SIGTERM.format(f"os.kill(os.getppid(), 15); os.kill(int(sys.argv[2]), {signal_number})"))
    code = "import os, sys; from decentralised_ppo.sweep.local import Job, Path, run_locally\n"
    code += "sys.exit(run_locally([Job(Path(sys.argv[-1]), (*sys.argv[1:], str(os.getpid())), 1)], 1, 1, []))"
    assert subprocess.run([sys.executable, "-c", code, *run.command], cwd=ROOT).returncode == expected_status
    with run.log_path.open() as log:
        fcntl.flock(log, fcntl.LOCK_EX)  # waits for the run to end
    assert (run.run_directory / "saved").exists()


@pytest.mark.slow
def test_a_killed_server_ends_the_sweep_in_one_line_and_its_runs_save(make_run):
    run = make_run("run", SAVE_ON_SIGTERM.format("time.sleep(0.2); os.kill(os.getppid(), 9)"))
    with pytest.raises(Stop, match="ended with exit status -9"):
        run_locally([run], 1, 1, [])
    with run.log_path.open() as log:
        fcntl.flock(log, fcntl.LOCK_EX)
    assert (run.run_directory / "saved").exists()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("import math\n", "import math\n", True),
        ("import torch\n", "import torch\nimport scipy\n", True),
        ("import torch\n", "import isaacgym\nimport torch\n", False),
        ("import torch\n", "os.environ['MKL_CBWR'] = 'AVX2'\nimport torch\n", False),
        ('"1000"', '"0"', False),
        ("import torch\n", "sys.path.insert(0, 'fork')\nimport torch\n", False),
        ("import torch\n", "import torch\nimport helper\n", False),
    ],
)
def test_a_script_that_prepares_its_imports_is_not_forked(old, new, expected, tmp_path):
    (tmp_path / "helper.py").write_text("import os\nos.putenv('NUMBA_CPU_NAME', 'generic')\n")
    (tmp_path / "copy.py").write_text(Path(ROOT, "ppo_decentralised_ram.py").read_text().replace(old, new))
    assert is_preload_safe(tmp_path / "copy.py") == expected
