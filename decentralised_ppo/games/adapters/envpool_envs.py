"""A vector environment of any EnvPool task. Shapes: N environments, A agents. docs/benchmarks.md gives the rules."""

import importlib.metadata
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.adapters.envpool_actions import BatchCodec
from decentralised_ppo.games.adapters.envpool_observations import BatchPreprocessor, RowPreprocessor
from decentralised_ppo.games.adapters.envpool_replay import ReplayablePools, scatter_rows
from decentralised_ppo.games.adapters.envpool_task import EnvPoolTask, Rows
from decentralised_ppo.games.interface import Games, GameSpec, Step
from decentralised_ppo.games.registry import wrap_env_errors

SHAPING_KEY, PLAYER_KEY, SMAX_STATE_KEY = "info:shaped_reward", "info:current_player", "info:world_state"
BOOKKEEPING_NAMES = {"env_id", "id", "bot_id", "current_player", "terminated", "truncated", "done", "discount", "elapsed_step"}
BOOKKEEPING_NAMES |= {"reward", "shaped_reward", "obs_size", "action_size", "benchmark_size", "inner_episode_done"}
SMAX_UNIT_FEATURES = 10  # health is the first

Truncation = tuple[Tensor | None, list[Tensor] | None, Tensor | None]  # a `Step`'s `cut`, `last_frames` and `last_state`
NO_TRUNCATION: Truncation = (None, None, None)


def list_metric_keys(task: EnvPoolTask) -> dict[str, str]:
    """Return the keys of the scalars in the task's `info`, by the names under which they are logged."""
    keys = {key.removeprefix("info:").removeprefix("players."): key for key in task.shapes if key.startswith("info:")}
    return {name: key for name, key in keys.items() if name not in BOOKKEEPING_NAMES and len(task.get_row_shape(key)) == 2}


def split_by_agent(values: np.ndarray, sizes: list[Any]) -> list[Tensor]:
    """Split `values` [A, N, ...], and cut each agent's last axis to its size, unless that is None."""
    if sizes[0] is None or min(sizes) == values.shape[-1]:
        return [torch.from_numpy(values[index]) for index in range(len(sizes))]
    return [torch.from_numpy(each[..., :size].copy()) for each, size in zip(values, sizes)]


def has_won_battle(state: list[float]) -> bool:
    """Whether only allies are alive in SMAX's world `state`: each unit's features, then their teams, then their types."""
    unit_count = len(state) // (SMAX_UNIT_FEATURES + 2)
    healths, teams = state[::SMAX_UNIT_FEATURES], state[-2 * unit_count : -unit_count]
    return {team for health, team in zip(healths, teams) if health > 0} == {0}


class EnvPoolEnvs(Games):
    frames_per_second = 10

    def __init__(self, spec: GameSpec) -> None:
        self.spec, self.task = spec, (task := EnvPoolTask(spec))
        if task.take_turns and spec.frame_skip > 1:
            raise Stop(f"--env-id {spec.env_id} is turn-based, so no action can be repeated; leave out --frame-skip")
        self.preprocessor, self.codec = BatchPreprocessor(task), BatchCodec(task)
        self.row_preprocessors = [RowPreprocessor(self.preprocessor, size) for size in task.observation_sizes]
        self.agents, self.take_turns, self.action_shape = task.agents, task.take_turns, self.codec.action_shape
        self.num_actions = [codec.count for codec in self.codec.codecs]
        self.image_shapes = [self.preprocessor.image_shape] * len(self.agents)
        self.state_key = task.find_key(SMAX_STATE_KEY, "info:state") if spec.with_state else None
        self.reward_keys = ["reward", *([SHAPING_KEY] if spec.shaping_timesteps and task.find_key(SHAPING_KEY) else [])]
        self.metric_keys = list_metric_keys(task)
        self.is_smax, self.is_hanabi = "SMAX" in task.name, "hanabi" in task.name.lower()
        reset_keys = [*self.preprocessor.keys.values(), self.codec.mask_key, self.codec.terminated_key, self.state_key]
        reset_keys.append(task.find_key(PLAYER_KEY))
        step_keys = [*self.reward_keys, "done", "trunc", task.find_key("terminated"), task.find_key(SMAX_STATE_KEY)]
        self.reset_keys = list(filter(None, reset_keys))
        self.pools = ReplayablePools(task, self.reset_keys, [*filter(None, step_keys), *self.metric_keys.values()])
        self.version = importlib.metadata.version("envpool")
        self.env_ids = np.arange(spec.num_envs, dtype=np.int32)
        self.all_present = np.ones((spec.num_envs, len(self.agents)), bool)
        self.timesteps = 0  # for the shaped reward's schedule, which a reset does not restart
        self.last_image: np.ndarray | None = None  # the latest episode's final image, once `draw` has been called

    def reset(self, seeds: list[int]) -> Step:
        with wrap_env_errors(self.spec.env_id):
            self.set_rows(self.pools.start_episodes(seeds))
        self.keep = ~self.all_present
        self.returns = np.zeros(len(seeds))  # the first agent's, in Hanabi
        score = np.zeros(self.keep.shape, np.float32)
        shaping = torch.zeros(score.shape) if SHAPING_KEY in self.reward_keys else None
        return self.make_step(score, np.ones(len(seeds), bool), shaping, NO_TRUNCATION)

    def set_rows(self, rows: Rows) -> None:
        self.rows = rows
        self.present = rows[PLAYER_KEY] == self.codec.agent_indices if self.take_turns else self.all_present.copy()

    def step(self, actions: Tensor) -> Step:
        try:
            return self.step_arrays(actions.numpy(force=True))
        except RuntimeError, ValueError, IndexError:  # what pybind11 makes of C++ errors
            with wrap_env_errors(self.spec.env_id):  # entering it in every step would cost a tenth of a small task's time
                raise

    def step_arrays(self, actions: np.ndarray) -> Step:
        rows, shaping, truncation = self.repeat_actions(actions), None, NO_TRUNCATION
        done = rows["done"].ravel()
        self.keep = self.keep | self.present if self.take_turns else self.all_present.copy()
        if SHAPING_KEY in rows:
            shaping = torch.from_numpy(rows[SHAPING_KEY] * max(1 - self.timesteps / self.spec.shaping_timesteps, 0))
        self.timesteps += len(done)
        if self.is_hanabi:
            self.returns += rows["reward"][:, 0]
        if np.count_nonzero(done):
            truncation = self.describe_truncation(rows) if np.count_nonzero(rows["trunc"]) else NO_TRUNCATION
            ended = self.env_ids[done]
            for env_index in ended.tolist():
                self.end_episode(rows, env_index)
            scatter_rows(rows, ended, self.pools.reset(ended))  # or EnvPool's next step would only reset
        self.set_rows(rows)
        return self.make_step(rows["reward"], done, shaping, truncation)

    def repeat_actions(self, actions: np.ndarray) -> Rows:
        """Step each environment up to --frame-skip times, until its episode ends or one of its actions is masked."""
        env_actions = self.codec.decode_actions(actions, self.present)
        rows = self.pools.step(self.env_ids, env_actions)
        for _ in range(self.spec.frame_skip - 1):
            can_repeat = ~rows["done"][:, 0]
            if self.codec.mask_key and (masks := self.codec.get_masks(rows, self.present)) is not None:
                can_repeat &= np.take_along_axis(masks.swapaxes(0, 1), actions[..., None], -1).reshape(len(actions), -1).all(1)
            if not len(env_ids := self.env_ids[can_repeat]):
                break
            later = self.pools.step(env_ids, env_actions[env_ids])
            scatter_rows(rows, env_ids, later | {key: rows[key][env_ids] + later[key] for key in self.reward_keys})
        return rows

    def describe_truncation(self, rows: Rows) -> Truncation:
        cut = self.keep & rows["trunc"] & ~rows.get("terminated", np.False_)
        return torch.from_numpy(cut), self.split_frames(self.get_frames(rows)), self.get_global_state(rows)

    def end_episode(self, rows: Rows, env_index: int) -> None:
        """Report the episode of `env_index`, whose last state is in `rows`."""
        if self.info_listener and (metrics := self.get_metrics(rows, env_index)):
            self.info_listener(env_index, metrics)
        if env_index == 0 and "render_mode" in self.task.kwargs:
            self.last_image = self.draw()
        self.keep[env_index], self.returns[env_index] = False, 0

    def get_metrics(self, rows: Rows, env_index: int) -> dict[str, float]:
        metrics = {name: float(rows[key][env_index].mean()) for name, key in self.metric_keys.items()}
        if self.is_smax:
            metrics["battle_won"] = float(has_won_battle(rows[SMAX_STATE_KEY][env_index, 0].tolist()))
        if self.is_hanabi:
            metrics["score"] = float(self.returns[env_index])
        return metrics

    def get_frames(self, rows: Rows) -> np.ndarray:
        frames = self.preprocessor.preprocess_rows(rows, len(self.agents))
        if self.codec.terminated_key:  # a terminated agent stays until the episode ends, since it may share later rewards
            frames[rows[self.codec.terminated_key].T] = 0
        return frames

    def split_frames(self, frames: np.ndarray) -> list[Tensor]:
        return split_by_agent(frames, self.task.observation_sizes)

    def get_global_state(self, rows: Rows) -> Tensor | None:
        return torch.from_numpy(rows[self.state_key].astype(np.float32)).flatten(1) if self.state_key else None

    def make_step(self, score: np.ndarray, done: np.ndarray, shaping: Tensor | None, truncation: Truncation) -> Step:
        frames, masks = self.get_frames(self.rows), self.codec.get_masks(self.rows, self.present)
        if self.take_turns:
            frames[~self.present.T] = 0  # Hanabi gives every player the current player's view
        mask_list = None if masks is None else split_by_agent(masks, self.num_actions)
        present, scores, keep, dones = map(torch.from_numpy, (self.present, score, self.keep, done))
        state, (cut, last_frames, last_state) = self.get_global_state(self.rows), truncation
        return Step(
            self.split_frames(frames), present, scores, keep, dones, mask_list, cut, last_frames, shaping, state, last_state
        )

    def compute_checksum(self) -> int:
        return zlib.crc32(b"".join(self.rows[key].tobytes() for key in self.preprocessor.keys.values()))

    def state(self) -> Any:
        episodes = {"keep": self.keep.tolist(), "returns": self.returns.tolist(), "checksum": self.compute_checksum()}
        return self.pools.get_state() | episodes | {"timesteps": self.timesteps, "version": self.version}

    def restore(self, state: Any) -> bool:
        self.timesteps = state["timesteps"]
        if state["version"] != self.version:  # a replay that diverged could make an illegal move, which may end the process
            return False
        with wrap_env_errors(self.spec.env_id):
            self.set_rows(self.pools.restore(state))
        self.keep, self.returns = np.array(state["keep"]), np.array(state["returns"])
        return self.compute_checksum() == state["checksum"]

    def draw(self) -> np.ndarray:
        """Return an image [height, width, 3] uint8 of environment 0."""
        with wrap_env_errors(self.spec.env_id):
            if "render_mode" not in self.task.kwargs:  # a pool takes it only at its construction
                self.task.kwargs["render_mode"] = "rgb_array"
                self.restore(self.state())
            return self.pools.get_pool(0).render()[0]

    def close(self) -> None:
        self.pools.pools.clear()  # which joins their threads
