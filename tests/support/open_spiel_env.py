"""A turn-based OpenSpiel game as a PettingZoo AEC environment. An agent observes its information state."""

import numpy as np
import pyspiel
from gymnasium import spaces
from pettingzoo import AECEnv


class OpenSpielEnv(AECEnv):
    metadata = {"name": "open_spiel"}

    def __init__(self, game="kuhn_poker"):
        self.game = pyspiel.load_game(game)
        self.possible_agents = [f"player_{index}" for index in range(self.game.num_players())]

    def observation_space(self, agent):
        return spaces.Box(0, 1, (self.game.information_state_tensor_size(),), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(self.game.num_distinct_actions())

    def observe(self, agent):
        return np.array(self.spiel_state.information_state_tensor(self.possible_agents.index(agent)), np.float32)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.spiel_state = list(self.possible_agents), self.game.new_initial_state()
        self.advance_to_decision()

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
        else:
            self.spiel_state.apply_action(action)
            self.advance_to_decision()

    def advance_to_decision(self):
        """Sample the chance nodes, and describe the state that follows. Rewards are paid only at the end."""
        state = self.spiel_state
        while state.is_chance_node():
            outcomes, probabilities = zip(*state.chance_outcomes())
            state.apply_action(outcomes[np.searchsorted(np.cumsum(probabilities[:-1]), self.rng.random())])
        self.agent_selection = self.agents[max(state.current_player(), 0)]
        self.rewards = dict(zip(self.agents, state.returns()))
        self._cumulative_rewards = dict(self.rewards)
        self.terminations = dict.fromkeys(self.agents, state.is_terminal())
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {
            agent: {"action_mask": state.legal_actions_mask(index) or None} for index, agent in enumerate(self.agents)
        }


env = OpenSpielEnv
