"""Selection of the device against a fake NVIDIA driver, and the error for a failed allocation."""

import ctypes
import os
import re
import sys
import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from forked_process import limit_address_space
from training_support import BATCH, SMALL, make_argv, ram, read_error_line, start_training_process, train

from decentralised_ppo.common import cuda
from decentralised_ppo.errors import command
from decentralised_ppo.sweep import cli as sweep_cli
from decentralised_ppo.training.device import select_device

DEFAULT_DEVICE_FLAGS = SMALL.replace("--no-cuda", "").split()
CUDA_SUCCESS, CUDA_ERROR_NO_DEVICE, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, CUDA_ERROR_UNKNOWN = 0, 100, 803, 999


@pytest.fixture
def install_driver(tmp_path, monkeypatch):
    """Return a function that fakes a machine on which torch finds no GPU. An `init_status` of None means no libcuda."""
    load_library = ctypes.CDLL

    def warn_and_find_no_gpu():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    def install(init_status=CUDA_SUCCESS, driver_version=12040, torch_cuda="13.0", device_file=True, variables=None):
        def get_version(pointer):
            pointer[0] = driver_version

        def load_fake_library(name, *args, **kwargs):
            if name != "libcuda.so.1":
                return load_library(name, *args, **kwargs)
            if init_status is None:
                raise OSError("libcuda.so.1: cannot open shared object file")
            return SimpleNamespace(cuInit=lambda _: init_status, cuDriverGetVersion=get_version)

        (tmp_path / "dev").mkdir()
        for name in ["nvidiactl", "nvidia0"] if device_file else ["nvidiactl"]:
            (tmp_path / "dev" / name).touch()
        monkeypatch.setattr(cuda, "DEVICE_DIRECTORY", tmp_path / "dev")
        monkeypatch.setattr(cuda, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": load_fake_library}))
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", warn_and_find_no_gpu)
        for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID"):
            monkeypatch.delenv(name, raising=False)
        for name, value in (variables or {}).items():
            monkeypatch.setenv(name, value)

    return install


@pytest.mark.filterwarnings("error:CUDA initialization")
@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, r"supports CUDA 12\.4.*needs CUDA 13; install driver 580 or later, or a torch built for CUDA 12"),
        ({"driver_version": 11080, "torch_cuda": "12.6"}, r"supports CUDA 11\.8.*driver 525"),
        ({"torch_cuda": None}, "built without CUDA"),
        ({"init_status": CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "driver_version": 13000}, r"failed to initialise \(error 803\)"),
        ({"init_status": None}, "libcuda.so.1 cannot be loaded"),
        ({"device_file": False}, "driver 580"),  # as under WSL
        ({"variables": {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "0"}}, "driver 580"),
        ({"variables": {"CUDA_VISIBLE_DEVICES": "GPU-abc"}}, "driver 580"),
    ],
)
def test_an_unusable_gpu_stops_the_run_with_the_fix(machine, expected, install_driver, tmp_path, capsys):
    install_driver(**machine)
    assert ram.main([*DEFAULT_DEVICE_FLAGS, "--total-timesteps", str(BATCH), "--run-dir", str(tmp_path / "run")]) == 1
    assert re.search(f"{expected}.*--no-cuda", read_error_line(capsys)) and not (tmp_path / "run").exists()
    assert select_device(ram.Args(cuda=False)).type == "cpu"


@pytest.mark.parametrize(
    "machine",
    [
        {"init_status": None, "device_file": False},
        {"init_status": CUDA_ERROR_NO_DEVICE},
        {"init_status": CUDA_ERROR_UNKNOWN, "device_file": False},
        {"variables": {"CUDA_VISIBLE_DEVICES": ""}},
        {"variables": {"CUDA_VISIBLE_DEVICES": "-1"}},
        {"variables": {"SLURM_JOB_ID": "7"}},
        {"variables": {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "NoDevFiles"}},
    ],
)
def test_an_absent_hidden_or_unallocated_gpu_selects_the_cpu(machine, install_driver):
    install_driver(**machine)
    assert select_device(ram.Args()).type == "cpu"


@pytest.mark.parametrize("failing_function", ["get_device_capability", "synchronize"])
def test_a_gpu_that_gives_no_context_stops_the_run(failing_function, tmp_path, monkeypatch, capsys):
    for name, value in {
        "is_available": True,
        "is_initialized": True,
        "get_device_capability": (9, 0),
        "get_arch_list": [],
    }.items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=value))
    error = RuntimeError("CUDA error: all devices are busy or unavailable\nCompile with TORCH_USE_CUDA_DSA")
    monkeypatch.setattr(torch.cuda, failing_function, Mock(side_effect=error))
    assert ram.main([*DEFAULT_DEVICE_FLAGS, "--run-dir", str(tmp_path / "run")]) == 1
    assert re.search(r"busy or unavailable\).*--no-cuda", read_error_line(capsys))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:CUDA initialization")
def test_an_unusable_gpu_stops_a_sweep(install_driver, tmp_path, capsys):
    install_driver()
    flags = ["seeds", "simple_spread", "--methods", "base", "--seeds", "1", "--out", str(tmp_path / "study")]
    assert sweep_cli.main([*flags, "--", *DEFAULT_DEVICE_FLAGS, "--total-timesteps", str(BATCH)]) == 1
    stderr = capsys.readouterr().err
    assert re.fullmatch("error: .*driver 580.*--no-cuda.*", stderr.splitlines()[-1])
    assert "Training" not in stderr and not list(tmp_path.rglob("train.log"))


@pytest.mark.slow
def test_no_cuda_on_the_command_line_hides_the_gpu_from_adam(tmp_path, monkeypatch):
    torch.cuda.is_available()  # CUDA reads the real variable now, so later tests keep any real GPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(sys, "argv", ["ppo_decentralised_ram.py", *make_argv("")])
    step, visible_devices = torch.optim.Adam.step, set()

    def record_and_step(*args, **kwargs):
        visible_devices.add(os.environ["CUDA_VISIBLE_DEVICES"])
        return step(*args, **kwargs)

    monkeypatch.setattr(torch.optim.Adam, "step", record_and_step)
    assert train(tmp_path, updates=1) == 0 and visible_devices == {""}


def test_no_cuda_in_a_call_leaves_the_gpu_to_later_runs(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert select_device(ram.parse_args(["--no-cuda"])).type == "cpu" and os.environ["CUDA_VISIBLE_DEVICES"] == "0"


@pytest.mark.slow
def test_an_env_that_exceeds_the_memory_limit_gives_one_line(tmp_path):
    flags = "--env-kwargs N=3000 --num-envs 64"
    process = start_training_process(tmp_path / "run", flags, 100, preexec_fn=limit_address_space)
    (line,) = process.communicate()[0].splitlines()
    assert process.returncode == 1 and re.match("error: ran out of memory.*--env-kwargs", line)
    assert not (tmp_path / "run").exists()


def test_any_command_reports_a_failed_allocation_and_raises_other_errors(capsys):
    assert command(lambda: torch.empty(2**60, dtype=torch.uint8))() == 1 and "ran out of memory" in read_error_line(capsys)
    with pytest.raises(ZeroDivisionError):
        command(lambda: 1 // 0)()
