"""An environment in which a central critic knows more than an agent's own."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class PartnerSeesBonus(ParallelEnv):
    """Each agent earns 1 for repeating the bit that it observes, and 3 if its partner's bit is set. Step 4 truncates."""

    metadata = {"name": "partner_sees_bonus"}
    possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self):
        self.bits = dict(zip(self.possible_agents, self.rng.integers(2, size=2).tolist()))
        return self.bits

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.step_count = np.random.default_rng(seed), list(self.possible_agents), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards = {agent: (actions[agent] == self.bits[agent]) + 3.0 * self.bits[other] for agent, other in ("ab", "ba")}
        self.step_count += 1
        truncations = dict.fromkeys(self.agents, self.step_count == 4)
        self.agents = [agent for agent in self.agents if not truncations[agent]]
        return self.observe(), rewards, dict.fromkeys(rewards, False), truncations, {agent: {} for agent in rewards}
