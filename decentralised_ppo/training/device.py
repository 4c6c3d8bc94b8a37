"""Selects a run's device."""

import os
import sys

import torch

from decentralised_ppo.common.cuda import has_usable_gpu
from decentralised_ppo.errors import Stop
from decentralised_ppo.training.flags import RunArgs


def check_architecture() -> None:
    """Reject a GPU for which torch has no kernels."""
    major, minor = capability = torch.cuda.get_device_capability()
    builds = [  # (is_ptx, (major, minor))
        (arch.startswith("compute"), divmod(int(arch.split("_")[1].rstrip("af")), 10)) for arch in torch.cuda.get_arch_list()
    ]
    # Machine code runs on later GPUs of the same major version, and PTX on any later GPU.
    is_supported = any((is_ptx or target[0] == major) and target <= capability for is_ptx, target in builds)
    if builds and not is_supported and torch.version.hip is None:
        advice = "an older CUDA, such as 12.6" if capability < min(target for _, target in builds) else "a newer CUDA"
        raise Stop(
            f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name()} (sm_{major}{minor}); "
            f"install a torch built for {advice} from pytorch.org, or pass --no-cuda"
        )


def check_gpu(precision: str) -> None:
    """Reject a GPU on which the first kernel would fail."""
    try:
        check_architecture()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # creates the context, which fails on a GPU that is full or in another's exclusive use
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise Stop(f"the GPU failed to initialise ({cause}); check it with nvidia-smi, or pass --no-cuda") from error
    if precision == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise Stop(f"the {torch.cuda.get_device_name()} has no bfloat16; pass --precision float32, or leave the flag out")


def hide_gpus() -> None:
    """Hide the GPUs from this process and its workers, if its own command line has --no-cuda.

    Adam's step opens a context on any visible GPU. CUDA reads the variable only once, so it must not be set in a program
    that passes --no-cuda to `main` and may use a GPU afterwards.
    """
    if {"--no-cuda", "--no_cuda"}.intersection(sys.argv[1:]):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def select_device(args: RunArgs) -> torch.device:
    """Return the GPU, or the CPU if `args.cuda` is off or there is no GPU. Raise `Stop` if the GPU is unusable."""
    if not args.cuda:
        hide_gpus()
    elif has_usable_gpu():
        check_gpu(args.precision)
        return torch.device("cuda")
    return torch.device("cpu")
