"""Cooperative Pong, rendered directly at the resolution of the observations."""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decentralised_ppo.common.jit import jit
from decentralised_ppo.errors import Stop
from decentralised_ppo.games.adapters.observations import GreyscalePreprocessor, ObservationPreprocessor
from decentralised_ppo.games.interface import Games, GameSpec, Step
from decentralised_ppo.games.registry import wrap_env_errors


class ResizeTables(NamedTuple):
    """Lookup tables for SuperSuit's bilinear resize_v1 of a black and white screen, which mixes 2×2 pixels into one."""

    left: Any  # [84]: the first of the two columns that each column reads
    top: Any  # [84]: the same for rows
    intensities: Any  # [84, 84, 16] uint8: a pixel, by which of its four are white; in reading order, they count 1, 2, 4 and 8


@cache
def compute_resize_tables(width: int, height: int) -> ResizeTables:
    (right_weight, left), (lower_weight, top) = (np.modf((np.arange(84) + 0.5) * (side - 1) / 84) for side in (width, height))
    intensity = np.zeros((84, 84, 16))
    for bit, (row_weight, column_weight) in enumerate(
        product((1 - lower_weight, lower_weight), (1 - right_weight, right_weight))
    ):
        intensity += np.outer(row_weight, column_weight)[..., None] * (np.arange(16) >> bit & 1)
    return ResizeTables(left.astype(int), top.astype(int), (255 * intensity + 0.5).astype(np.uint8))


def draw_rects(rects: np.ndarray, width: int, height: int) -> np.ndarray:
    """Render white `rects` [N, rect, (x, y, w, h)] on black, as observations [N, 84, 84]."""
    return draw_near_rects(rects, width, height, *compute_resize_tables(width, height))


@jit
def draw_near_rects(rects: Any, width: int, height: int, left: Any, top: Any, intensities: Any) -> Any:
    frames = np.zeros((len(rects), 84, 84), np.uint8)
    for n in range(len(rects)):
        for x, y, w, h in rects[n]:
            for row in range(max(y * 84 // height - 1, 0), min((y + h) * 84 // height + 2, 84)):
                for column in range(max(x * 84 // width - 1, 0), min((x + w) * 84 // width + 2, 84)):
                    white = 0
                    for bit in range(4):
                        white += is_covered(rects[n], left[column] + bit % 2, top[row] + bit // 2) << bit
                    frames[n, row, column] = intensities[row, column, white]
    return frames


def draw_rects_in_torch(rects: Tensor, left: Tensor, top: Tensor, intensities: Tensor) -> Tensor:
    """`draw_rects` in torch, which computes all pixels at once."""
    x, y, w, h = rects[..., None, None].unbind(2)  # each [N, rect, 1, 1]
    white = torch.zeros((), dtype=torch.long, device=rects.device)
    for bit in range(4):
        dx, dy = left + bit % 2 - x, top[:, None] + bit // 2 - y
        white = white + (((dx >= 0) & (dx < w)) & ((dy >= 0) & (dy < h))).any(1) * 2**bit
    return intensities.expand(len(rects), -1, -1, -1).gather(3, white[..., None])[..., 0]


@jit(inline="always")
def is_covered(rects: Any, x: int, y: int) -> bool:
    inside = False
    for r in range(len(rects)):
        inside |= (0 <= x - rects[r, 0] < rects[r, 2]) & (0 <= y - rects[r, 1] < rects[r, 3])
    return inside


class BilinearPreprocessor(GreyscalePreprocessor):
    """The library's screen [height, width, 3], sampled at the points that `draw_rects` uses."""

    def preprocess(self, observation: Any) -> np.ndarray:
        if np.ndim(observation) != 3:
            raise Stop(f"an observation has shape {np.shape(observation)}; give Cooperative Pong's own, with no wrapper")
        intensity = np.asarray(observation)[..., 2]
        if not intensity.any():
            raise Stop("an observation is blank; Cooperative Pong draws only when it is made with render_mode='rgb_array'")
        for _ in range(2):  # the rows, and then the columns
            weight, below = np.modf((np.arange(84)[:, None] + 0.5) * (len(intensity) - 1) / 84)
            rows = below[:, 0].astype(int)
            intensity = ((1 - weight) * intensity[rows] + weight * intensity[rows + 1]).T
        return np.ascontiguousarray(intensity + 0.5, np.uint8)


class CooperativePong(Games):
    """The library's physics, with all copies rendered at once at 84×84. Its own rendering is most of a step's cost."""

    agents, num_actions = ["paddle_0", "paddle_1"], [3, 3]

    def __init__(self, spec: GameSpec) -> None:
        self.env_id, self.kwargs, self.frame_skip = spec.env_id, spec.env_kwargs | {"render_mode": None}, spec.frame_skip
        self.draw_on_device: Callable[[Tensor], Tensor] | None = None

    def reset(self, seeds: list[int]) -> Step:
        from pettingzoo.butterfly.cooperative_pong.cooperative_pong import CooperativePong as Physics

        with wrap_env_errors(self.env_id):
            self.games: list[Any] = [Physics(np.random.default_rng(seed), **self.kwargs) for seed in seeds]
            for env in self.games:
                env.render = lambda: None
                env.reset()
        return self.make_step(np.zeros(len(seeds)), np.ones(len(seeds), bool))

    def make_preprocessor(self) -> ObservationPreprocessor:
        return BilinearPreprocessor()

    @staticmethod
    def get_rects(env: Any) -> list[Any]:
        return [env.ball._rect, *env.p0.rects, *env.p1.rects]

    def get_all_rects(self) -> np.ndarray:
        values = [value for env in self.games for rect in self.get_rects(env) for value in rect[:]]
        return np.array(values).reshape(len(self.games), -1, 4)

    def enable_fusion(self, fuser: Any) -> None:
        """Render on the GPU if that reproduces the host's frames. A step then transfers rectangles, and not pixels."""
        size, rects = self.games[0].area.size, self.get_all_rects()
        tables = [torch.from_numpy(table).to(fuser.device) for table in compute_resize_tables(*size)]
        compiled = fuser.compile(draw_rects_in_torch)
        captured = fuser.capture(lambda rects: compiled(rects.to(tables[0].device), *tables))
        generator = np.random.default_rng(0)
        for _ in range(4):  # the first calls are checked and recorded, and the last is replayed
            moved = rects.copy()
            moved[..., :2] = generator.integers(-5, size, moved[..., :2].shape)
            if not np.array_equal(captured(torch.from_numpy(moved)).cpu().numpy(), draw_rects(moved, *size)):
                return fuser.refuse("Cooperative Pong's drawing", "it gives other frames on this device")
        self.draw_on_device = captured

    def make_step(self, score: np.ndarray, done: np.ndarray) -> Step:
        step = Step.from_shared_episode([], np.stack([score, score], 1, dtype=np.float32), done).to(self.device)
        if self.draw_on_device:
            frames = self.draw_on_device(torch.from_numpy(self.get_all_rects()))
        else:
            frames = torch.from_numpy(draw_rects(self.get_all_rects(), *self.games[0].area.size))
        return step._replace(frames=[frames, frames])

    def step(self, actions: Tensor) -> Step:
        score, done = np.zeros(len(self.games)), np.zeros(len(self.games), bool)
        for n, (env, (left, right)) in enumerate(zip(self.games, actions.tolist())):
            for _ in range(self.frame_skip):
                env.step(left, "paddle_0")
                env.step(right, "paddle_1")
                score[n] += env.rewards["paddle_0"]
                if env.terminate or env.truncate:  # the time limit is part of the task, so it is not bootstrapped
                    done[n] = True
                    env.reset()
                    break
        if not np.isfinite(score).all():
            raise Stop(f"--env-id {self.env_id} gave a reward of NaN or infinity")
        return self.make_step(score, done)

    def state(self) -> Any:
        return [
            {
                "rects": [rect[:] for rect in self.get_rects(env)],
                "speed": [float(speed) for speed in env.ball._speed],
                "frames": env.num_frames,
                "generator": env.randomizer.bit_generator.state,
            }
            for env in self.games
        ]

    def restore(self, state: Any) -> bool:
        for env, saved in zip(self.games, state):
            for rect, coordinates in zip(self.get_rects(env), saved["rects"]):
                rect.update(coordinates)
            env.ball._speed, env.num_frames = list(saved["speed"]), saved["frames"]
            env.randomizer.bit_generator.state = saved["generator"]
        return True
