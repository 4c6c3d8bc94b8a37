"""An EnvPool task's specification, and calls to its pools. Shapes: n environments of a call, A agents.

EnvPool's state is a flat dict of arrays, such as "obs", "reward" and "info:players.action_mask". `Rows` holds some of them, as
[n, A, ...] if they have a row for each player and as [n, 1, ...] otherwise. The calls are those beneath EnvPool's `step` and
`reset`, whose conversions to and from nested dicts would take as long as a small task's simulation.
"""

import difflib
import importlib.util
from typing import Any

import numpy as np
from gymnasium import spaces

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.interface import GameSpec
from decentralised_ppo.games.registry import ENVPOOL_PREFIX, wrap_env_errors

Rows = dict[str, np.ndarray]

RESERVED_KWARGS = {"num_envs": "--num-envs", "batch_size": "--num-envs", "num_threads": "--threads"}
RESERVED_KWARGS |= {"seed": "--seed", "env_seed": "--seed"}
POOL_OPTIONS = {*RESERVED_KWARGS, "max_num_players", "thread_affinity_offset", "base_path", "gym_reset_return_info"}
# Any other family's pools of several players answer only in whole batches and in any order, so they get a batch size of 1.
SYNCHRONOUS_FAMILIES = {"envpool.jaxmarl", "envpool.lab2d", "envpool.mpe2", "envpool.pettingzoo"}
# EnvPool presents each of these teams as one player, whose observation and action are the whole team's.
JUMANJI_TEAM_TASKS = {"Cleaner", "Connector", "LevelBasedForaging", "MMST", "MultiCVRP", "RobotWarehouse", "SearchAndRescue"}
MAX_INTEGER_RANGE = 2**16  # an integer action with wider bounds is a quantity, not a choice


def find_task(env_id: str) -> tuple[str, str]:
    """Return the name of the task that `env_id` names, and the module of its family."""
    if not importlib.util.find_spec("envpool"):
        raise Stop(f"--env-id {env_id} needs EnvPool; from this project's directory, run: pip install -e '.[envpool]'")
    import envpool

    name, names = env_id.removeprefix(ENVPOOL_PREFIX), envpool.list_all_envs()
    if name in names:
        return name, envpool.registration.registry.specs[name][0]
    similar = [each for each in names if name.lower() in each.lower()][:3] or difflib.get_close_matches(name, names)
    advice = f"try {', '.join(ENVPOOL_PREFIX + each for each in similar)}" if similar else "envpool.list_all_envs() lists them"
    raise Stop(f"--env-id {env_id} is not a task of EnvPool {envpool.__version__}; {advice}")


def resize_action_space(space: Any, size: int | None) -> Any:
    """Remove the padding of `space` beyond `size` actions or dimensions, and read a `Box` of integers as choices."""
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(size or space.n, start=space.start)
    if not isinstance(space, spaces.Box):
        return space
    if space.dtype.kind in "iu" and (counts := space.high.astype(float) - space.low + 1).max() <= MAX_INTEGER_RANGE:
        return spaces.MultiDiscrete(counts, start=space.low)
    return spaces.Box(space.low[:size], space.high[:size], dtype=space.dtype.type) if size else space


class EnvPoolTask:
    """The task that `spec.env_id` names, with `spec.env_kwargs`."""

    def __init__(self, spec: GameSpec) -> None:
        self.spec, self.kwargs, self.is_synchronous = spec, dict(spec.env_kwargs), True
        self.packed_names: list[str] = []
        for name in sorted(self.kwargs.keys() & RESERVED_KWARGS):
            raise Stop(f"--env-kwargs {name} cannot be given to {spec.env_id}; use {RESERVED_KWARGS[name]}")
        with wrap_env_errors(spec.env_id):
            self.name, family = find_task(spec.env_id)
            is_team = self.name.removeprefix("Jumanji/").partition("-")[0] in JUMANJI_TEAM_TASKS
            if is_team and spec.composite_spaces != "single":
                raise Stop(
                    f"--env-id {spec.env_id} is a team that EnvPool presents as one player, so it cannot be decentralised; "
                    "give --composite-spaces single to train one centralised agent"
                )
            pool = self.make_pool([1])
            first = dict(zip(pool._state_keys, self.call_pool(pool, np.zeros(1, np.int32))))
        if getattr(pool.spec.config, "auto_reset", False):  # it would replace an episode's last observation
            self.kwargs["auto_reset"] = False
        self.shapes = {key: tuple(array_spec.shape) for key, array_spec in pool.spec.state_array_spec.items()}  # −1 is players
        # A few MuJoCo families pack a dict of observations into one array, and have their own conversion to unpack it.
        if pool._to.__module__ != "envpool.python.gymnasium_envpool":
            self.packed_names = list(pool.observation_space)
            self.shapes = {key.replace("obs", "packed", 1): shape for key, shape in self.shapes.items()}
            self.shapes |= {f"obs:{name}": (-1, *space.shape) for name, space in pool.observation_space.items()}
        if first["reward"].ndim > 1:
            raise Stop(f"--env-id {spec.env_id} has {first['reward'].shape[1]} objectives, and a reward must be one number")
        *_, self.action_spec = pool.spec.action_array_spec.values()
        self.action_shape = (-1, *(side for side in self.action_spec.shape if side != -1))  # of a call's actions
        self.player_count = len(first["reward"])
        if self.player_count > 1 and family not in SYNCHRONOUS_FAMILIES:
            self.kwargs["batch_size"], self.is_synchronous = 1, False
        self.take_turns = "info:current_player" in first and self.player_count > 1
        # The players that are not agents are the bots of a Melting Pot scenario, which ignore their actions.
        self.agent_players = np.flatnonzero(first.get("info:players.bot_id", np.full(self.player_count, -1)) < 0)
        self.agents = [f"agent_{player}" for player in self.agent_players]
        unpadded = np.full(len(self.agents), None)  # only MPE2 pads
        self.observation_sizes = first.get("info:players.obs_size", unpadded).tolist()
        self.observation_space = pool.observation_space
        action_sizes = first.get("info:players.action_size", unpadded).tolist()
        self.action_spaces = [resize_action_space(pool.action_space, size) for size in action_sizes]

    def find_key(self, *keys: str) -> str | None:
        """Return the first of `keys` that the task's state has, with at least one value."""
        return next((key for key in keys if key in self.shapes and all(self.shapes[key])), None)

    def get_row_shape(self, key: str) -> tuple[int, ...]:
        shape = self.shapes[key]
        return (-1, self.player_count, *shape[1:]) if shape[:1] == (-1,) else (-1, 1, *shape)

    def make_pool(self, seeds: list[int]) -> Any:
        import envpool

        thread_count = min(self.spec.threads, len(seeds))
        try:
            return envpool.make_gymnasium(
                self.name, num_envs=len(seeds), num_threads=thread_count, env_seed=seeds, **self.kwargs
            )
        except TypeError as error:  # its message is a page of C++ signatures
            config = envpool.make_spec(self.name).config._asdict()
            defaults = " ".join(f"{name}={value!r}" for name, value in config.items() if name not in POOL_OPTIONS)
            problem = f"--env-kwargs {self.spec.env_kwargs} has an unknown name or a value of the wrong type"
            raise Stop(f"{problem}; the defaults of {self.spec.env_id} are {defaults}") from error

    def call_pool(self, pool: Any, env_ids: np.ndarray, actions: np.ndarray | None = None) -> list[np.ndarray]:
        """Step `env_ids`, [n] int32 in ascending order, or reset them if there are no `actions`. Return their state."""
        if actions is None:
            pool._reset(env_ids)
        else:
            actions = actions.reshape(self.action_shape)
            pool._send([env_ids, env_ids.repeat(len(actions) // len(env_ids)), actions])
        if self.is_synchronous:
            arrays = pool._recv()
        else:
            replies = sorted((pool._recv() for _ in env_ids), key=lambda reply: reply[0].item())  # by "info:env_id"
            arrays = list(map(np.concatenate, zip(*replies)))
        if self.packed_names:
            observations, _ = pool._to(arrays, True, True)
            arrays += [observations[name] for name in self.packed_names]
        return arrays

    def get_spaces(self) -> dict[str, tuple[Any, Any]]:
        return {agent: (self.observation_space, space) for agent, space in zip(self.agents, self.action_spaces)}
