"""The error message of a run that is out of memory."""

import json
from typing import Any

from decentralised_ppo.errors import is_out_of_memory

SIZES = ("num_envs", "num_steps", "frame_stack", "actor_size", "critic_size", "hidden_size", "minibatch_size", "buffer_size")


def describe_out_of_memory(error: BaseException, args: Any) -> str | None:
    """Return one line with the flags to change, or None if `error` is not a failed allocation."""
    if not is_out_of_memory(error):
        return None
    flags = [f"--{name.replace('_', '-')} ({getattr(args, name):,})" for name in SIZES if hasattr(args, name)]
    if env_kwargs := getattr(args, "env_kwargs", None):
        flags.insert(0, f"--env-kwargs ({json.dumps(env_kwargs)})")
    alternative = f", or raise --num-minibatches ({count})" if (count := getattr(args, "num_minibatches", None)) else ""
    resource = "the GPU's memory" if "CUDA" in str(error) or "CUBLAS" in str(error) else "memory"
    return f"ran out of {resource}; lower one of {', '.join(flags)}{alternative}"
