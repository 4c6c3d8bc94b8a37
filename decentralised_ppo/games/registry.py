"""Resolve an --env-id to its entry point, and construct the environment."""

import difflib
import importlib
import importlib.util
import os
import pkgutil
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.matrix import MATRIX_GAMES
from decentralised_ppo.storage.migrations import check_env_id

ENVPOOL_PREFIX = "envpool:"
LEE_PREFIX = "lee_"  # the prefix of the environments of the baselines' study
BUILT_IN_ENTRY_POINTS = {
    "lee_pong": "decentralised_ppo.games.lee_atari:Pong",
    "lee_space_invaders": "decentralised_ppo.games.lee_atari:SpaceInvaders",
    "lee_simple_reference": "mpe2.simple_reference_v3:parallel_env",  # the study keeps mpe2's defaults
    "lee_simple_tag": "mpe2.simple_tag_v4:parallel_env",
} | dict.fromkeys(MATRIX_GAMES, "decentralised_ppo.games.matrix:MatrixGame")
DISSERTATION_ENVS = {  # timesteps, and whether rewards are clipped
    "simple_spread": (25_000_000, True),
    "simple_spread_v2": (25_000_000, True),
    "space_invaders": (40_000_000, True),
    "cooperative_pong": (32_000_000, False),
    "pong": (40_000_000, False),
    "boxing": (60_000_000, False),
}
OLD_API_ADVICE = (
    "that is the old API. Return (observations, infos) from reset(seed=None, options=None), "
    "and (observations, rewards, terminations, truncations, infos) from step"
)


def find_env(env_id: str) -> tuple[str, str]:
    """Return the canonical name of `env_id`, and its entry point as `module:function` or `module:Gymnasium-id`."""
    if env_id == "simple_spread_v2":
        return env_id, ""
    if is_envpool(env_id):  # checked at construction, since a report on its runs must not need the package
        return env_id, env_id
    check_env_id(env_id)
    normalised = env_id.lower().replace("-", "_").split("/")[-1]
    if ":" not in env_id and normalised in BUILT_IN_ENTRY_POINTS:
        return normalised, BUILT_IN_ENTRY_POINTS[normalised]
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # so that the console commands also find a user's module
    if re.fullmatch(r"[\w.]+:[\w./:-]+|\w+(\.\w+)+", env_id):
        return env_id, env_id if ":" in env_id else f"{env_id}:parallel_env"
    import gymnasium
    import pettingzoo

    registered = [*pettingzoo.aec_registry.values(), *pettingzoo.parallel_registry.values()]  # the last entry wins
    entry_points = {f"{spec.name}_v{spec.version}": str(spec.entry_point) for spec in registered}
    mpe = importlib.util.find_spec("mpe2")
    for module in pkgutil.iter_modules(mpe and mpe.submodule_search_locations or []):
        if match := re.fullmatch(r"(\w+)_v\d+", module.name):
            entry_points[module.name] = f"mpe2.{match[1]}.{match[1]}:parallel_env"
    for versioned, entry_point in entry_points.items():
        if normalised in (versioned, name := versioned.rsplit("_v", 1)[0]):
            return name, entry_point
    if env_id in gymnasium.registry:
        return env_id, f"gymnasium:{env_id}"
    if env_id.isidentifier() and importlib.util.find_spec(env_id):
        return env_id, f"{env_id}:parallel_env"
    names = [*DISSERTATION_ENVS, *BUILT_IN_ENTRY_POINTS, *entry_points]
    suggestions = difflib.get_close_matches(normalised, names, 1) or DISSERTATION_ENVS
    others = "an import path such as my_package.my_env, or a Gymnasium id after its package, as in rware:rware-tiny-2ag-v2"
    raise Stop(f"--env-id {env_id!r} is unknown; try {', '.join(suggestions)}, or {others}, or {ENVPOOL_PREFIX}TASK")


@contextmanager
def wrap_env_errors(env_id: str) -> Iterator[None]:
    """Convert any exception from the environment into a `Stop` that names its cause and source line."""
    try:
        yield
    except Stop:
        raise
    except (Exception, SystemExit) as error:
        raise Stop(f"--env-id {env_id}{describe_error(env_id, error)}") from error


def describe_error(env_id: str, error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    location = f"({frame.filename}:{frame.lineno})"
    if isinstance(error, ModuleNotFoundError) and error.name:
        module = find_env(env_id)[1].split(":")[0]
        if f"{module}.".startswith(f"{error.name}."):
            return f" cannot be found ({error}); install its package, or run from the directory that holds it"
        fix = f"pip install 'pettingzoo[{module.split('.')[1]}]'" if module.startswith("pettingzoo.") else "install it"
        return f" needs a package that is not installed ({error}); {fix}"
    # An environment's own wrappers often meet the old API first, so it is detected by the error that it causes.
    if "not enough values to unpack (expected 5, got 4)" in str(error):
        return f" returns four values from step; {OLD_API_ADVICE}"
    if "reset() got an unexpected keyword argument" in str(error):
        return f" cannot be reset with a seed and options ({error}); {OLD_API_ADVICE}"
    if type(error).__name__ == "NoSuchDisplayException":  # pyglet's
        return " draws only on a display; where there is none, put xvfb-run before the command"
    return f", with its --env-kwargs, raised {type(error).__name__}: {error} {location}"


def list_gymnasium_specs(name: str) -> list[Any]:
    """Return Gymnasium's specs for the id `name`, or for each of its versions if `name` has no version."""
    import gymnasium

    return [spec for spec in gymnasium.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]


def open_env(env_id: str, kwargs: dict[str, Any]) -> Any:
    """Construct one PettingZoo or Gymnasium environment with `kwargs`."""
    import gymnasium

    module_name, name = find_env(env_id)[1].split(":", 1)
    with wrap_env_errors(env_id):
        module = importlib.import_module(module_name)
        for function in (name, "env", "raw_env") if name == "parallel_env" else (name,):
            if callable(getattr(module, function, None)):
                return getattr(module, function)(**kwargs)
        if name.isidentifier() and not list_gymnasium_specs(name):
            raise Stop(
                f"--env-id {env_id} has no {name}; name a function or a class that makes the environment, as module:make"
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not in the possible render_modes")  # Foraging has more than it lists
            return gymnasium.make(name, **{"disable_env_checker": True} | kwargs)  # the checker objects to a list of rewards


def check_observation_type(env_id: str, pixels: bool, images: bool) -> None:
    if images and not pixels:
        raise Stop(f"--env-id {env_id} gives images; train it with ppo_decentralised_pixel.py")
    if pixels and not images:
        raise Stop(f"--env-id {env_id} gives vectors, not images; train it with ppo_decentralised_ram.py")


def is_atari(env_id: str) -> bool:
    return find_env(env_id)[1].startswith("pettingzoo.atari.")


def is_envpool(env_id: str) -> bool:
    return env_id.startswith(ENVPOOL_PREFIX)


def has_shaped_reward(env_id: str) -> bool:
    """Whether `env_id` is a layout of either version of Overcooked, the only tasks with `info["shaped_reward"]`."""
    return env_id.split("/")[:2] in (["envpool:JaxMARL", "overcooked"], ["envpool:JaxMARL", "overcooked_v2"])


def is_built_in(env_id: str) -> bool:
    """Whether `env_id` is one of the dissertation's, Atari's, mpe2's or this package's own environments."""
    prefixes = ("pettingzoo.atari.", "mpe2.", "decentralised_ppo.")
    return env_id in DISSERTATION_ENVS or find_env(env_id)[1].startswith(prefixes)
