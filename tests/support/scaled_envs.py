"""Environments with badly scaled observations or rewards, which the tuned recipe must learn with no flags."""

import numpy as np
from toy_envs import Toy


class FarFromZero(Toy):
    """One of three readings is 1,005 and the others 1,000. Each agent earns 1 for naming it, in each of ten steps."""

    def __init__(self):
        super().__init__(length=10)
        self.answers = {}

    def observe(self, agent):
        self.answers[agent] = self.random.integers(3)
        return np.float32(1000) + 5 * np.eye(3, dtype=np.float32)[self.answers[agent]]

    def reward(self, agent, action):
        return float(action == self.answers[agent])


class LargeRewards(FarFromZero):
    """The readings are 1 and 0. A right answer earns 500, and a wrong one 400."""

    def observe(self, agent):
        return (super().observe(agent) - 1000) / 5

    def reward(self, agent, action):
        return 400 + 100 * super().reward(agent, action)
