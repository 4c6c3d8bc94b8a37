"""Fakes of Slurm's commands, and of a machine with three GPUs as NVIDIA documents it, whose state is files in $MACHINE."""

import os

from training_support import ROOT

UUIDS = [f"GPU-{digit * 8}-{digit * 4}-{digit * 4}-{digit * 4}-{digit * 12}" for digit in "abc"]

# It quits on request even with clients, so only the launcher's ordering keeps it running until they have saved.
CONTROL = """
pipe=${CUDA_MPS_PIPE_DIRECTORY:-$MACHINE/site}
if [ "$1" = -f ]; then
    [ "$FAULT" != daemon ] || { echo "Starting"; echo "Failed to bind"; exit 1; }
    echo $$ >> "$MACHINE/daemons"
    echo "start $CUDA_VISIBLE_DEVICES" >> "$MACHINE/events"
    echo "$CUDA_VISIBLE_DEVICES" > "$pipe/control"
    while [ -e "$pipe/control" ] || [ "$FAULT" = ignores_quit ]; do sleep 0.02; done
    exit
fi
[ -s "$pipe/control" ] || { echo "Cannot find MPS control daemon process"; exit 1; }
read -r command
case $command in
    get_server_list) [ ! -e "$pipe/server" ] || echo 4242 ;;
    quit) echo quit >> "$MACHINE/events"; rm "$pipe/control" ;;
    *) echo "$command" >> "$MACHINE/events"; exit 1 ;;
esac
"""

SMI = """
[ "$FAULT" != memory ] || { echo "[N/A], [N/A], Default"; exit; }
used=0
for mib in $(cat "$MACHINE/${1#--id=}"/* 2>/dev/null); do used=$((used + mib)); done
echo "$((10000 - used)), 10000, ${COMPUTE_MODE:-Default}"
"""

# A client of a daemon sees only the daemon's GPUs, numbered from 0.
LIBCUDA = f"""
import ctypes, os, pathlib
class Cuda:
    def cuInit(self, flags):
        pipe = pathlib.Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or os.environ["MACHINE"] + "/site")
        gpus, visible, fault = {UUIDS}, os.environ["CUDA_VISIBLE_DEVICES"], os.environ.get("FAULT")
        if (pipe / "control").exists() and fault != "unreachable":
            if fault == "server":
                return 805
            (pipe / "server").touch()
            gpus = (pipe / "control").read_text().split()
        self.gpu = dict(zip("012", gpus)).get(visible, visible)
        return 0 if self.gpu in gpus else 100
    def cuDeviceGetUuid(self, identity, device):
        identity.raw = bytes.fromhex(self.gpu[4:].replace("-", ""))
    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = {{75: int(os.environ.get("GENERATION", 9))}}[attribute]
    cuDeviceGet = cuDevicePrimaryCtxRetain = cuDevicePrimaryCtxRelease_v2 = lambda *_: 0
class CDLL(ctypes.CDLL):
    def __new__(cls, name, *args, **kwargs):
        return Cuda() if name == "libcuda.so.1" else super().__new__(cls)
ctypes.CDLL = CDLL
"""


def write_program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def install_slurm(bin_directory, monkeypatch):
    """Put fakes on the PATH. sbatch copies its script to ./submitted, and its environment to ./sbatch_environment."""
    bin_directory.mkdir(exist_ok=True)
    sbatch = 'cp "$1" submitted; env > sbatch_environment; echo Submitted batch job 8'
    for name, text in {"sbatch": sbatch, "scontrol": "echo MaxArraySize = 9", "squeue": "", "srun": ""}.items():
        write_program(bin_directory / name, text)
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(bin_directory), prepend=os.pathsep)


def install_gpus(directory, monkeypatch):
    for name in ("bin", "site", *UUIDS):
        (directory / name).mkdir(parents=True)
    for name in ("events", "daemons"):
        (directory / name).touch()
    write_program(directory / "bin/nvidia-cuda-mps-control", CONTROL)
    write_program(directory / "bin/nvidia-smi", SMI)
    (directory / "bin/sitecustomize.py").write_text(LIBCUDA)
    for name in [name for name in os.environ if name.startswith("CUDA_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MACHINE", str(directory))
    monkeypatch.setenv("PATH", str(directory / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(directory / "bin"), str(ROOT)]))
