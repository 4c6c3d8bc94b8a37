"""What the launcher submits, and how a job requeues itself, against fakes of Slurm's commands."""

import os
import shlex
from pathlib import Path

import pytest
from mps_fakes import install_slurm, write_program

from decentralised_ppo.sweep import cli, job
from decentralised_ppo.sweep.pool import Job
from decentralised_ppo.sweep.slurm import Cluster, run_on_slurm


@pytest.fixture(autouse=True)
def bin_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    install_slurm(tmp_path / "bin", monkeypatch)
    return tmp_path / "bin"


def make_run(script="true"):
    return Job(Path("seed_1").absolute(), ("sh", "-c", script), 1000)


def submit(run, cluster):
    return run_on_slurm([run], Path.cwd(), cluster, None, 1, False)


def read_sbatch_variables():
    return dict(line.partition("=")[::2] for line in Path("sbatch_environment").read_text().splitlines())


@pytest.mark.parametrize(
    ("sbatch", "variables", "expected"),
    [
        *((option, "", True) for option in ["gres=gpu", "gres=gpu:a100:10", "gres=tmp:1G,gpu:1", "gres=gres/gpu:1"]),
        *((option, "", True) for option in ["gres=shard:2", "gres=mps:50", "gpus=v100:1", "gpus-per-node=1"]),
        *((option, "", True) for option in ["tres-per-task=gres/gpu:1", "tres-per-task=cpu=2,gres/gpu=1"]),
        *((option, "", False) for option in ["", "gres=gpu:0", "gpus=0", "gres=none", "gres=gpumem:8G", "comment=gpu"]),
        *(("", variable, True) for variable in ["SBATCH_GPUS=1", "SBATCH_GRES=shard:1", "SBATCH_GPUS_PER_TASK=a100:1"]),
        *(("", variable, True) for variable in ["SBATCH_GPUS_PER_NODE=2", "SBATCH_TRES_PER_TASK=gres/gpu=1"]),
        *(("", variable, False) for variable in ["SBATCH_GPUS=", "SBATCH_GRES=tmp:1G", "SBATCH_PARTITION=gpu"]),
        ("gres=tmp:1G", "SBATCH_GRES=gpu:1", False),  # the flag overrides the variable
        ("gres=tmp:1G", "SBATCH_GPUS=1", True),
    ],
)
def test_every_spelling_of_a_gpu_request_is_recognised(sbatch, variables, expected, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("=", 1))
    assert Cluster(sbatch=tuple(sbatch.split())).has_gpus() == expected


@pytest.mark.slow
def test_a_job_with_a_gpu_from_the_environment_gets_cuda_unless_declined(monkeypatch, capsys):
    monkeypatch.setenv("SBATCH_GRES", "shard:1")
    for training_flags, expected in [([], {"--cuda"}), (["--no-cuda"], {"--no-cuda"})]:
        assert (
            cli.main([*shlex.split("seeds simple_spread --seeds 1 --methods base --slurm --dry-run --"), *training_flags]) == 0
        )
        assert {"--cuda", "--no-cuda"}.intersection(capsys.readouterr().out.split()) == expected


@pytest.mark.parametrize(("gres", "expected"), [("tmp:1G", "gpu:2,tmp:1G"), ("gpu:a100:1", "gpu:a100:1")])
def test_another_resource_does_not_replace_the_gpus(gres, expected):
    assert submit(make_run(), Cluster(gpus=2, sbatch=(f"gres={gres}",))) == 0
    assert f"#SBATCH --gres={expected}\n" in Path("submitted").read_text()


def test_input_variables_do_not_override_the_launcher(monkeypatch):
    overriding = """SBATCH_EXPORT=NONE SBATCH_SIGNAL=B:USR1@5 SBATCH_OUTPUT=/dev/null SBATCH_ERROR=/dev/null SBATCH_NO_REQUEUE=1
        SBATCH_OPEN_MODE=truncate SBATCH_ARRAY_INX=1-9 SBATCH_WAIT=1 SBATCH_CLUSTERS=other SBATCH_JOB_NAME=x SBATCH_TIMELIMIT=1
        SBATCH_MEM_PER_CPU=1 SBATCH_CPUS_PER_GPU=9 SBATCH_GPUS=4 SLURM_EXPORT_ENV=NONE SRUN_EXPORT_ENV=NONE SLURM_NTASKS=2
        SLURM_TIMELIMIT=1 SLURM_GRES=none"""
    overriding = dict(variable.split("=") for variable in overriding.split())
    inherited = {"SBATCH_ACCOUNT": "lab", "SBATCH_QOS": "long", "SLURM_MPI_TYPE": "none"}
    for name, value in (overriding | inherited).items():
        monkeypatch.setenv(name, value)
    assert submit(make_run(), Cluster(gpus=1)) == 0
    assert {name: value for name, value in read_sbatch_variables().items() if name in overriding | inherited} == inherited
    assert "#SBATCH --signal=USR2@120\n" in Path("submitted").read_text() and overriding.items() <= os.environ.items()


@pytest.mark.parametrize("failing_command", [None, "show", "requeue"])
def test_a_failed_requeue_is_reported_by_the_job_and_by_the_launcher(failing_command, bin_directory, monkeypatch, capsys):
    scontrol = f"""[ "$1 $2" != "show config" ] || exit 0
        [ "$1" != {failing_command} ] || {{ echo "Requested operation is presently disabled" >&2; exit 1; }}
        echo "$@" >> calls; echo JobState=RUNNING"""
    write_program(bin_directory / "scontrol", scontrol)
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    run = make_run("echo 128,0 > seed_1/updates.csv; kill -USR2 $PPID; exec sleep 60")  # the warning of the time limit
    with pytest.raises(SystemExit):
        job.train_runs([run], 1, os.getcwd())
    job_log = capsys.readouterr().out
    status, launcher_log = submit(run, Cluster()), capsys.readouterr().err
    if failing_command:
        assert "requeue failed (Requested operation is presently disabled)" in job_log and "requeued" not in job_log
        assert status == 1 and "not requeued (Requested operation is presently disabled)" in launcher_log
    else:
        assert job_log == "Saved and requeued.\n" and Path("calls").read_text() == "show job 8\nrequeue 8\n" and status == 0
