"""An environment with continuous actions and a known optimum."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class MatchPoint(ParallelEnv):
    """Each agent observes −1 or 1, and earns the mean product of that and its action. The best return is 4."""

    metadata = {"name": "match_point"}
    possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (2 if agent == "a" else 3,))

    def observe(self):
        self.target = self.rng.choice(np.float32([-1, 1]), 1)
        return dict.fromkeys(self.agents, self.target)

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.step_count = np.random.default_rng(seed), list(self.possible_agents), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        rewards = {agent: float((action * self.target).mean()) for agent, action in actions.items()}
        self.step_count += 1
        observations, done = self.observe(), dict.fromkeys(self.agents, self.step_count == 4)
        self.agents = [agent for agent in self.agents if not done[agent]]
        return observations, rewards, done, dict.fromkeys(done, False), {agent: {} for agent in done}
