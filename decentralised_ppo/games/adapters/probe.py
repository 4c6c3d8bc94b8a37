"""A trial of an environment before training: its spaces, its data files, and whether its instances can share a process."""

import importlib
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.adapters.data_files import FileRecorder
from decentralised_ppo.games.adapters.env_shard import EnvShard
from decentralised_ppo.games.adapters.episode_replay import ReplayableEnv
from decentralised_ppo.games.adapters.global_rng import GlobalRngState
from decentralised_ppo.games.interface import Step
from decentralised_ppo.games.registry import find_env

MIN_STEPS, MAX_STEPS, MAX_SECONDS = 16, 1000, 1.0  # between these, the trial lasts until an episode has ended
MAX_BLANK_STEPS = 200


class EnvDescription(NamedTuple):
    agents: list[Any]  # the environment's own keys
    num_actions: list[int]
    action_shape: tuple[int, ...]
    image_shapes: list[tuple[int, ...]]


def iterate_random_steps(env: ReplayableEnv, step: Step) -> Iterator[Step]:
    """Yield the steps after `step`. The actions depend only on the masks."""
    rng = np.random.default_rng(0)
    while True:
        actions = [(mask * (1 + rng.random(mask.shape))).argmax(-1).tolist() for mask in step.masks or []]
        yield (step := env.step(actions, lambda _: None))


def has_visible_content(env: ReplayableEnv, first_step: Step, image_shapes: list[tuple[int, ...]]) -> bool:
    """Whether any image of a short rollout is not uniform, or any non-zero frame differs from the first."""

    def is_visible(step: Step) -> bool:
        return any(
            frame.any() and ((frame != start).any() or np.ptp(frame.ravel()[: np.prod(shape)]))
            for frame, start, shape in zip(step.frames, first_step.frames, image_shapes)
        )

    return is_visible(first_step) or any(map(is_visible, islice(iterate_random_steps(env, first_step), MAX_BLANK_STEPS)))


class EnvProbe(EnvShard):
    """Call `describe_env`, and then, only in a process of its own, `play_interleaved`."""

    def describe_env(self, plays_alone: bool) -> EnvDescription:
        if plays_alone:
            self.file_recorder = FileRecorder(self.spec.env_kwargs)
        with warnings.catch_warnings(action="ignore"):
            env = self.open_env(1)
            step = env.reset()
            self.stack_steps([step])  # which checks it
            adapters = [agent_state.space_adapter for agent_state in env.adapter.agent_states]
            image_shapes = [adapter.preprocessor.image_shape for adapter in adapters]
            step = self.play_alone(env, step) if plays_alone else step
            if self.spec.pixels and not has_visible_content(env, step, image_shapes):
                advice = "it may need --env-kwargs render_mode=rgb_array"
                raise Stop(f"--env-id {self.spec.env_id} gives only blank frames; {advice}")
            self.close()
            if plays_alone:
                self.repeat_imports()
                class_names = {base.__name__ for layer in env.wrapper.list_layers() for base in type(layer).__mro__}
                self.file_recorder.scan_sources(self.modules.user_sources, class_names)
        self.declared_agents, action_counts = [each.agent for each in adapters], [each.num_actions for each in adapters]
        return EnvDescription(self.declared_agents, action_counts, adapters[0].actions.action_shape, image_shapes)

    def play_alone(self, env: ReplayableEnv, step: Step) -> Step:
        """Record what `play_interleaved` must reproduce, and return the last step."""
        self.checksums, deadline = [], time.monotonic() + MAX_SECONDS
        for step in islice(iterate_random_steps(env, step), MAX_STEPS):  # noqa: B020
            self.checksums.append((env.checksum, step.done))
            if len(self.checksums) >= MIN_STEPS and (env.episodes[-1].index or time.monotonic() > deadline):
                break
        self.changes_globals = bool(env.tracker and env.tracker.has_global_changes())
        return step

    def repeat_imports(self) -> None:
        """Import the user's modules again, so that the recorder sees the files that they read at import."""
        modules = {name: sys.modules.pop(name) for name in self.modules.user_sources if name in sys.modules}
        with suppress(Exception), GlobalRngState(1):  # a module need not support a second import
            importlib.import_module(find_env(self.spec.env_id)[1].split(":")[0])
            for name in modules:
                importlib.import_module(name)
        sys.modules.update(modules)

    def list_data_files(self, _: Any) -> list[Path]:
        return self.file_recorder.list_data_files()

    def play_interleaved(self, _: Any) -> bool:
        """Return whether a new instance repeats the first one's steps while another runs beside it, and no global changed."""
        null_descriptor = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2):  # a simulator may complain at length about a second instance
            os.dup2(null_descriptor, descriptor)
        self.file_recorder.forget_writes()
        with warnings.catch_warnings(action="ignore"):
            env, other_steps, checksums = self.open_env(1), None, []
            for step in islice(iterate_random_steps(env, env.reset()), len(self.checksums)):
                checksums.append((env.checksum, step.done))
                if not other_steps:  # it starts a step late, so that its reset interrupts an episode
                    other_env = self.open_env(2)
                    other_steps = iterate_random_steps(other_env, other_env.reset())
                next(other_steps)
            self.close()
        return checksums == self.checksums and not self.changes_globals
