"""A study on a real one-node Slurm that the test starts for itself. Opt in with TEST_SLURM=1; see docs/studies.md."""

import getpass
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from sweep_support import WITH_FLAG, with_regulariser, write_copy
from training_support import BATCH, ROOT, SMALL, count_logged_updates, is_same_run, read_error_line, train

from decentralised_ppo.storage.run_config import read_config
from decentralised_ppo.sweep.cli import main

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("TEST_SLURM") != "1", reason="starts Slurm's daemons; set TEST_SLURM=1"),
]

UPDATES = 60
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
MailProg=/bin/true
MaxArraySize=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=open Nodes={host} Default=YES
PartitionName=closed Nodes={host} State=DOWN
"""


def run_slurm_command(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def list_queued_jobs(field="%i"):
    return run_slurm_command("squeue", "--noheader", "--array", f"--format={field}").split()


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline, run_slurm_command("scontrol", "show", "job")
        time.sleep(0.1)


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def daemons():
    with ExitStack() as stack:

        def start_daemon(*command):
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.terminate)

        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))  # a socket's path must be short
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH_", "SCANCEL_", "SQUEUE_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        patch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
        host = socket.gethostname().split(".")[0]
        (home / "slurm.conf").write_text(CONFIG.format(home=home, host=host, user=getpass.getuser(), ports=find_free_ports(2)))
        (home / "spool").mkdir()
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_until((home / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", "-N", host)
        wait_until(lambda: "idle\n" in run_slurm_command("sinfo", "--noheader", "--format=%T"))
        yield


@pytest.fixture
def sweep(daemons, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(flags, *more, updates=UPDATES):
        extra = [*SMALL.split(), "--total-timesteps", str(updates * BATCH)]
        return main(["seeds", "simple_spread", "--slurm", "--out", "my study", *flags.split(), *more, "--", *extra])

    yield run
    if jobs := list_queued_jobs():
        run_slurm_command("scancel", *jobs)
    wait_until(lambda: not list_queued_jobs())


def test_a_study_survives_a_requeue_despite_overriding_variables(sweep, tmp_path, monkeypatch, capsys):
    for variable in ("EXPORT=NONE", "OUTPUT=/dev/null", "NO_REQUEUE=1", "OPEN_MODE=truncate"):
        monkeypatch.setenv(*f"SBATCH_{variable}".split("="))
    flags = "--methods reco_neg --seeds 1 2 --runs-per-job 2 --time 30 --mem 2G"
    assert sweep(flags, "--setup", "cd /", "echo 'set up'") == 0
    (job,) = list_queued_jobs()
    wait_until(lambda: sum(count_logged_updates(run) > 0 for run in tmp_path.glob("my study/*/*/seed_*")) > 0)
    run_slurm_command("scancel", "--signal=USR2", job)  # the warning that comes before the time limit
    wait_until(lambda: list_queued_jobs("%T") == ["PENDING"])
    runs = sorted(tmp_path.glob("my study/*/*/seed_*"))
    assert 0 < max(map(count_logged_updates, runs)) < UPDATES

    assert sweep(flags) == 0 and list_queued_jobs() == [job]
    assert "2 in waiting ones" in capsys.readouterr().err
    # Slurm would hold it for two minutes. It must not start in the second that its old credential was revoked.
    run_slurm_command("scontrol", "update", f"JobId={job}", "StartTime=now+3")
    wait_until(lambda: not list_queued_jobs())
    assert re.search(r"JobState=COMPLETED.*Restarts=1 ", run_slurm_command("scontrol", "--oneliner", "show", "job", job))
    assert any("Resuming from timestep" in (run / "train.log").read_text() for run in runs)
    assert (tmp_path / f"my study/slurm/{job}_0_log.out").read_text().count("set up") == 2
    for seed, run in enumerate(runs, 1):
        assert train(tmp_path / str(seed), f"--seed {seed}", UPDATES) == 0 and is_same_run(run, tmp_path / str(seed))
    assert sweep(flags) == 0 and not list_queued_jobs()


def test_arrays_fit_the_limit_and_nothing_is_queued_twice(sweep, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "open")
    flags = "--methods base --partition closed --account lab --time 1-0 --cpus 2 --jobs 1 --seeds 1 2 3 4"
    assert sweep(flags, "--sbatch", "comment=it's mine") == 0
    first = list_queued_jobs()
    assert len(first) == 4 and len({job.split("_")[0] for job in first}) == 2
    job_description = run_slurm_command("scontrol", "show", "job", first[0])
    for field in ("Partition=closed", "Account=lab", "TimeLimit=1-00:00:00", "CPUs/Task=2", "Comment=it's mine", "Throttle=1"):
        assert field in job_description

    run_slurm_command("scancel", first.pop())
    monkeypatch.setenv("SQUEUE_STATES", "RUNNING")
    assert sweep(f"{flags} 5") == 0
    monkeypatch.delenv("SQUEUE_STATES")
    assert len(list_queued_jobs()) == 5 and set(first) < set(list_queued_jobs())
    assert sorted(json.loads(Path("my study/slurm/jobs.json").read_text()).values()) == sorted(list_queued_jobs())


def test_a_cancelled_job_saves_and_stays_cancelled(sweep, tmp_path):
    assert sweep("--methods base --seeds 1", updates=10**6) == 0
    wait_until(lambda: any(map(count_logged_updates, tmp_path.glob("my study/*/*/seed_1"))))
    run_slurm_command("scancel", *list_queued_jobs())
    wait_until(lambda: not list_queued_jobs())
    (config,) = tmp_path.glob("my study/*/*/seed_1/config.json")
    assert json.loads(config.read_text())["status"] == "interrupted"


@pytest.mark.exhaustive
def test_a_copy_is_swept_from_inside_srun_to_a_stop_and_then_from_its_best(sweep, tmp_path, capsys):
    write_copy("mine.py", with_regulariser(0.5), WITH_FLAG)
    sweep_flags = "seeds simple_spread --slurm --mem 2G --script mine.py --methods mine"
    training = f"-- {SMALL} --total-timesteps {UPDATES * BATCH} --stop-at {2 * BATCH}"
    tuning = f"{sweep_flags} --out tuning --seeds 1 --grid widths=2,3 --runs-per-job 2 {training}".split()
    outer = ["srun", "--ntasks=1", "--mem-per-cpu=1G", "--cpu-bind=cores", sys.executable, ROOT / "scripts/sweep.py"]
    subprocess.run([*outer, *tuning], check=True)
    wait_until(lambda: not list_queued_jobs())
    assert [read_config(run)["stopped_at"] for run in tmp_path.glob("tuning/*/*/seed_1")] == [2 * BATCH] * 2
    assert main(tuning) == 0 and not list_queued_jobs() and "100% trained" in capsys.readouterr().err

    assert main(f"{sweep_flags} --out final --seeds 9 --best-from tuning {training}".split()) == 0
    Path("mine.py").write_text("raise SystemExit(1)")  # the job has its own copy
    wait_until(lambda: not list_queued_jobs())
    (config,) = map(read_config, tmp_path.glob("final/*/*/seed_9"))
    assert config["status"] == "stopped" and config["settings"]["widths"] in ([2], [3])


def test_refusals_and_broken_jobs_are_explained(sweep, capsys):
    assert sweep("--methods base --seeds 1 2 --partition nowhere") == 1
    assert re.fullmatch(r"error: .*nowhere.*", capsys.readouterr().err.splitlines()[-1])
    assert sweep("--methods base --out 100%") == 1 and "%" in read_error_line(capsys)
    assert sweep("--methods base --seeds 1", "--setup", "no-such-command") == 0
    wait_until(lambda: not list_queued_jobs())
    assert sweep("--methods base --seeds 1 --partition closed") == 1
    assert re.search(r"Failed: .*_log.out\n.*no-such-command", capsys.readouterr().err) and len(list_queued_jobs()) == 1
