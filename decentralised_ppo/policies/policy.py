"""`load_policy`: a run's agents in a loop of the user's own. Shapes: A agents and K actions, in one environment."""

import os
import secrets
import warnings
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from decentralised_ppo.common.tensors import gumbel
from decentralised_ppo.errors import Stop
from decentralised_ppo.games import Step, View, make_games
from decentralised_ppo.games.adapters.space_adapter import make_space_adapters_by_name
from decentralised_ppo.games.registry import is_atari
from decentralised_ppo.policies.agents import make_action_generator
from decentralised_ppo.policies.loader import Loader
from decentralised_ppo.policies.saved_run import SavedRun, describe_env_change, read_run
from decentralised_ppo.storage.run_config import read_config

WAITING = torch.zeros(1, dtype=torch.bool)


class PythonLoader(Loader):
    """Names a refusal's fix as an argument of `load_policy`."""

    trust_option = "trust_scripts=True"

    def format_script_option(self, path: str) -> str:
        return f"script={path!r}"


def _check_integer(name: str, value: Any, minimum: int) -> None:
    if value is not None and not (isinstance(value, (int, float, np.integer)) and value % 1 == 0 and value >= minimum):
        raise Stop(f"{name} must be a whole number, {minimum} or above, not {value!r}")


class Policy:
    """A run's agents in one environment. Call `reset` as each episode begins, and `act` at each step of the environment."""

    def __init__(self, run: SavedRun, loader: Loader, greedy: bool, frame_skip: int, rom_path: str | None) -> None:
        self.greedy, self.frame_skip = greedy, frame_skip
        self.env_id, self.env_kwargs = run.settings["env_id"], run.settings["env_kwargs"]
        self._space_adapters = list(make_space_adapters_by_name(run.make_env_spec(rom_path=rom_path)).values())
        self._agent_keys = [space_adapter.agent for space_adapter in self._space_adapters]
        self._agent_indices = {key: index for index, key in enumerate(self._agent_keys) if str(key) in run.trained_agents}
        self.agents = list(self._agent_indices)
        self._seats = [space_adapter.make_seat(agent_index) for agent_index, space_adapter in enumerate(self._space_adapters)]
        self._unmasked = [np.ones(seat.logits_shape, bool) for seat in self._seats]
        self._no_noise = [torch.zeros(1, *seat.logits_shape) for seat in self._seats]
        # Sprites flicker, so training saw the brighter of the last two screens that an action was held for.
        self._merges_screens = run.pixels and is_atari(self.env_id) and frame_skip > 1
        self._may_wait = run.settings["adapter_rules"] > 1
        self._screens: dict[int, np.ndarray] = {}
        self._has_acted = np.zeros(len(self._seats), bool)
        self._actions = np.zeros((len(self._seats), *self._seats[0].action_shape), np.int64)  # each agent's latest
        self._repeats_left = np.zeros(len(self._seats), int)  # the calls for which each agent will still repeat that
        self._generator = make_action_generator(secrets.randbits(40))
        first = self._make_step({}, {})
        self._act = loader.load_agents(run, self._seats, first).make_act_function(list(self._agent_indices.values()), first)

    def reset(self, seed: int | None = None, agent: Any = None) -> None:
        """Clears every agent's memory, or one agent's. A seed restarts the random numbers that actions are sampled with."""
        _check_integer("seed", seed, 0)
        indices = slice(None) if agent is None else self._get_agent_index(agent)
        self._has_acted[indices] = False
        self._repeats_left[indices] = 0
        if seed is not None:
            self._generator = make_action_generator(int(seed))

    def act(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
        """The environment's own action for each agent that has an observation. The others wait, and keep their memory."""
        infos = {} if infos is None else infos
        for name, value in (("observations", observations), ("infos", infos)):
            if not isinstance(value, Mapping):
                raise Stop(f"{name} must be a dict by agent, as in {{{self.agents[0]!r}: ...}}, not a {type(value).__name__}")
        observed = {
            self._get_agent_index(agent): observation for agent, observation in observations.items() if observation is not None
        }
        masks = {n: self._space_adapters[n].get_action_mask(observed[n], infos.get(self._agent_keys[n])) for n in observed}
        acting = {n: observed[n] for n in observed if masks[n].any()}
        # As in training, all choose again as soon as one has no action to hold, or one that is now masked.
        if not all(
            self._repeats_left[n] and self._space_adapters[n].actions.is_legal(masks[n], self._actions[n]) for n in acting
        ):
            self._select_actions(acting, masks)
        self._repeats_left[list(acting)] -= 1
        if self._may_wait:  # else a missing agent is only being asked for apart, as in the AEC form of an Atari environment
            self._repeats_left[[n for n in self._agent_indices.values() if n not in acting]] = 0
        if self._merges_screens:
            self._screens |= {n: np.array(screen) for n, screen in acting.items() if not self._repeats_left[n]}
        indices = {n: self._actions[n] if n in acting else np.zeros_like(self._actions[n]) for n in observed}
        return {self._agent_keys[n]: self._space_adapters[n].decode_action(indices[n].tolist()) for n in observed}

    def _get_agent_index(self, agent: Any) -> int:
        if agent not in self._agent_indices:
            raise Stop(f"{agent!r} is not an agent of this run; its agents are {', '.join(map(repr, self.agents))}")
        return self._agent_indices[agent]

    def _get_frame(self, agent_index: int, observation: Any) -> np.ndarray:
        if self._merges_screens and self._has_acted[agent_index]:
            observation = np.maximum(observation, self._screens[agent_index])
        try:
            return self._space_adapters[agent_index].preprocess_observation(observation)
        except (ValueError, TypeError) as error:
            raise Stop(f"the observation of {self._agent_keys[agent_index]} is not one of {self.env_id}: {error}") from error

    def _make_step(self, acting: dict[int, Any], masks: dict[int, np.ndarray]) -> Step:
        """The observations in `acting` as the `Step` of a vector environment of size 1."""
        indices = range(len(self._seats))
        frames = [self._get_frame(n, acting[n]) if n in acting else self._space_adapters[n].blank for n in indices]
        allowed = [masks[n] if n in acting else self._unmasked[n] for n in indices]
        present = np.array([[n in acting for n in indices]])  # [1, A]
        return Step(
            frames=[torch.from_numpy(frame[None]) for frame in frames],
            present=torch.from_numpy(present),
            score=torch.zeros(present.shape),
            keep=torch.from_numpy(present & self._has_acted),
            done=torch.from_numpy(~self._has_acted.any(keepdims=True)),  # true as an episode begins
            masks=[torch.from_numpy(mask[None]) for mask in allowed],
        )

    def _select_actions(self, acting: dict[int, Any], masks: dict[int, np.ndarray]) -> None:
        step = self._make_step(acting, masks)
        moving = [None if seat.number in acting else WAITING for seat in self._seats]
        views = list(map(View, step.frames, step.keep.unbind(1), step.masks or [], moving))
        noise = self._no_noise if self.greedy else [gumbel(zeros.shape, self._generator) for zeros in self._no_noise]
        actions = self._act(step, views, torch.tensor(self._actions[None]), dict(enumerate(noise)))
        for n in acting:
            self._actions[n] = actions[n][0].numpy()
            self._has_acted[n] = True
            self._repeats_left[n] = self.frame_skip


def load_policy(
    run_directory: str | os.PathLike[str],
    *,
    greedy: bool = False,
    seed: int | None = None,
    snapshot: int | None = None,
    script: str | os.PathLike[str] | None = None,
    trust_scripts: bool = False,
    frame_skip: int | None = None,
    rom_path: str | None = None,
) -> Policy:
    """The agents of the run in `run_directory`, on the CPU. Whatever goes wrong raises `decentralised_ppo.errors.Stop`.

    greedy: take the likeliest actions, rather than sample them as training does.
    seed: of the sampling, which otherwise differs each time.
    snapshot: the timesteps of a snapshot to play in place of the checkpoint.
    script: your own copy of a training script, if it changed how agents act.
    trust_scripts: allow the script in the run directory to be executed.
    frame_skip: the calls of `act` for which each action is held. By default the run's; give 1 if your environment skips.
    rom_path: a directory that AutoROM filled, for an Atari game.
    """
    for name, value, minimum in (("seed", seed, 0), ("snapshot", snapshot, 1), ("frame_skip", frame_skip, 1)):
        _check_integer(name, value, minimum)
    path = Path(run_directory).expanduser()
    if not (path / "config.json").is_file():
        raise Stop(f"{path} has no config.json; give the directory of one run")
    (run,) = read_run(path, read_config(path), None if snapshot is None else [int(snapshot)])
    loader = PythonLoader([] if script is None else [Path(script).expanduser()], trust_scripts)
    policy = Policy(run, loader, greedy, int(frame_skip or run.settings["frame_skip"]), rom_path)
    policy.reset(seed)
    if describe_env_change([run]):  # the run's hash may also cover data files, which only a vector environment lists
        with closing(make_games(run.make_env_spec(rom_path))) as envs:
            if change := describe_env_change([run], envs.data_files):
                warnings.warn(change, stacklevel=2)
    return policy
