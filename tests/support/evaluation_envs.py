"""Environments for the tests of evaluation. They have their own module, since training imports and hashes it."""

from pathlib import Path

import numpy as np
from gymnasium import spaces
from toy_envs import Toy


class SeededLengthEnv(Toy):
    """The first seed fixes the episode length at 1 or 9 steps. `render` encodes the time as a shade of red."""

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode, self.length = render_mode, None

    def reset(self, seed=None, options=None):
        if self.length is None:
            self.length = 1 + 8 * (seed % 2)
        return super().reset(seed)

    def render(self):
        return np.full((33, 47, 3), (20 * self.time, 0, 0), np.uint8) if self.render_mode == "rgb_array" else None


class NoSuchDisplayError(Exception):
    pass


class DisplayOnlyEnv(SeededLengthEnv):
    def render(self):
        raise NoSuchDisplayError


class NoRenderEnv(SeededLengthEnv):
    def render(self):
        return None


class PrizeFile(Toy):
    def reward(self, agent, action):
        return float(Path("prize.txt").read_text())


class Dials(Toy):
    """An action has two continuous dimensions, and earns 10 times the first plus the second. The last info has the length."""

    def action_space(self, agent):
        return spaces.Box(0, 1, (2,))

    def reward(self, agent, action):
        return float(10 * action[0] + action[1])

    def info(self, agent):
        return {"elapsed": self.time, "is_success": True}


class Buttons(Toy):
    """Joint actions, and an image beside a vector. `b` has no legal move on odd steps."""

    def observation_space(self, agent):
        return spaces.Dict(image=spaces.Box(0, 255, (3, 20, 20), np.uint8), vector=super().observation_space(agent))

    def action_space(self, agent):
        return spaces.MultiDiscrete([3, 2])

    def observe(self, agent):
        return {"image": self.random.integers(256, size=(3, 20, 20), dtype=np.uint8), "vector": super().observe(agent)}

    def info(self, agent):
        return {"action_mask": np.full(5, agent == "a" or self.time % 2 == 0)}

    def reward(self, agent, action):
        return float((2 * action[0] + action[1]) * 6**self.time)  # so that a score spells out every action


class Levers(Toy):
    """`a` has a continuous action of two dimensions, and so two heads. `b` has one head, whose mask changes at each step."""

    def action_space(self, agent):
        return spaces.Box(-1, 1, (2,)) if agent == "a" else spaces.Discrete(3)

    def info(self, agent):
        return {"action_mask": np.arange(3) != self.time % 3} if agent == "b" else {}

    def reward(self, agent, action):
        assert agent == "a" or action != self.time % 3
        return float(np.sum(action * np.array([5, 1])) * 3**self.time)
