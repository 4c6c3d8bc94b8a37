"""Distinguishes a machine without a GPU from one whose GPU torch cannot use."""

import ctypes
import os
import re
import warnings
from pathlib import Path

import torch

from decentralised_ppo.errors import Stop

DEVICE_DIRECTORY = Path("/dev")
CUDA_ERROR_NO_DEVICE = 100
REQUIRED_DRIVERS = {12: "driver 525 or later", 13: "driver 580 or later"}  # by CUDA's major version


def are_gpus_hidden() -> bool:
    """Return whether CUDA_VISIBLE_DEVICES selects no GPU. Slurm sets it in every job that it allocates a GPU."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "" if "SLURM_JOB_ID" in os.environ else "0")
    return not re.match(r"\s*(\d|GPU-|MIG-)", visible_devices)


def has_gpu_device_file() -> bool:
    """Return whether this process may open a GPU's device file. `os.access` also applies a cgroup's device rules."""
    return any(os.access(path, os.R_OK | os.W_OK) for path in DEVICE_DIRECTORY.glob("nvidia[0-9]*"))


def diagnose_gpu() -> str | None:
    """Return why torch finds no GPU, with the fix, or None if this process has no GPU."""
    if are_gpus_hidden():
        return None
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        if not has_gpu_device_file():
            return None
        return "libcuda.so.1 cannot be loaded; install NVIDIA's driver, or start the container with GPU support"
    status = driver.cuInit(0)
    # A cluster's CPU nodes often have the library too, and there cuInit fails with one of several codes.
    if status == CUDA_ERROR_NO_DEVICE or (status and not has_gpu_device_file()):
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA; install a CUDA build from pytorch.org"
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.pointer(version))  # 12040 is CUDA 12.4
    driver_major, torch_major = version.value // 1000, int(torch.version.cuda.split(".")[0])
    if 0 < driver_major < torch_major:
        return (
            f"its driver supports CUDA {driver_major}.{version.value % 1000 // 10}, and torch {torch.__version__} needs "
            f"CUDA {torch_major}; install {REQUIRED_DRIVERS.get(torch_major, 'a newer driver')}, "
            f"or a torch built for CUDA {driver_major} from pytorch.org"
        )
    error_code = f" (error {status})" if status else ""
    return f"CUDA failed to initialise{error_code}; check the driver with nvidia-smi, and any `ulimit -v`"


def has_usable_gpu() -> bool:
    """Return whether torch can use a GPU. Raise `Stop` if there is a GPU and torch cannot use it."""
    with warnings.catch_warnings(action="ignore"):  # torch warns, over several lines, of what `diagnose_gpu` reports
        if torch.cuda.is_available():
            return True
    if diagnosis := diagnose_gpu():
        raise Stop(f"this machine has a GPU, but {diagnosis}; or pass --no-cuda to train on the CPU")
    return False
