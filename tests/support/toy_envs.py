"""Small PettingZoo environments, each with one property. Tests name them by import path, as users name their own."""

import os
import signal
import threading

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Toy(ParallelEnv):
    """Two agents observe noise, and each one's reward is its action. Episodes are truncated after `length` steps."""

    metadata = {"name": "toy"}

    def __init__(self, length=5, fault=None):
        self.possible_agents, self.length, self.fault, self.steps = ["a", "b"], length, fault, 0

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return self.random.normal(size=3).astype(np.float32)

    def info(self, agent):
        return {}

    def reward(self, agent, action):
        return float(action)

    def is_terminated(self, agent):
        return False

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        return {agent: self.observe(agent) for agent in self.agents}, {agent: self.info(agent) for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        rewards = {agent: self.reward(agent, action) for agent, action in actions.items()}
        self.time, self.steps = self.time + 1, self.steps + 1
        observations, infos = {agent: self.observe(agent) for agent in actions}, {agent: self.info(agent) for agent in actions}
        if self.steps == 40:
            self.inject_fault(observations, rewards, infos)
        terminated, truncated = (
            {agent: self.is_terminated(agent) for agent in actions},
            dict.fromkeys(actions, self.time >= self.length),
        )
        self.agents = [agent for agent in self.agents if not (terminated[agent] or truncated[agent])]
        return observations, rewards, terminated, truncated, infos

    def inject_fault(self, observations, rewards, infos):
        match self.fault:
            case "raise":
                raise ZeroDivisionError("the toy broke")
            case "unpicklable":
                raise RuntimeError("the toy broke", threading.Lock())
            case "nan_observation":
                observations["b"][0] = np.nan
            case "nan_reward":
                rewards["a"] = np.nan
            case "huge_reward":
                rewards["a"] = 1e30
            case "all_masked":
                infos["a"] = {"action_mask": [0, 0, 0]}
            case "exit":
                os._exit(7)
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)


parallel_env = Toy


class Ragged(Toy):
    """Three heterogeneous agents. `b` terminates after two steps. `a` has a mask in its observation, and `c` in its info."""

    def __init__(self):
        super().__init__(length=7)
        self.possible_agents, self.allowed = ["a", "b", "c"], {}

    def observation_space(self, agent):
        masked = spaces.Dict(observation=spaces.Box(-9, 9, (2, 2)), action_mask=spaces.MultiBinary(4))
        return {"a": masked, "b": spaces.Discrete(5), "c": super().observation_space(agent)}[agent]

    def action_space(self, agent):
        return {"a": spaces.Discrete(4), "b": spaces.Discrete(2, start=5), "c": spaces.Discrete(3)}[agent]

    def observe(self, agent):
        if agent == "a":  # its last action is never allowed
            self.allowed[agent] = np.array([1, *self.random.integers(2, size=2), 0], np.int8)
            return {"observation": self.random.normal(size=(2, 2)), "action_mask": self.allowed[agent]}
        return self.random.integers(5) if agent == "b" else super().observe(agent)

    def info(self, agent):
        if agent != "c":
            return {}
        self.allowed[agent] = np.roll([1, 1, 0], self.time)
        return {"action_mask": self.allowed[agent]}

    def reward(self, agent, action):
        assert action in (5, 6) if agent == "b" else self.allowed[agent][action]
        return float(action)

    def is_terminated(self, agent):
        return agent == "b" and self.time == 2


class Recall(Toy):
    """Each agent observes a cue, then zeros for four steps, and earns 1 for naming the cue. Without memory it earns 1/3."""

    def reset(self, seed=None, options=None):
        self.cues = {}
        return super().reset(seed)

    def observe(self, agent):
        if self.time:
            return np.zeros(3, np.float32)
        self.cues[agent] = self.random.integers(3)
        return np.eye(3, dtype=np.float32)[self.cues[agent]]

    def reward(self, agent, action):
        return float(self.time == self.length - 1 and action == self.cues[agent])

    def is_terminated(self, agent):
        return self.time == self.length


class Screen(Toy):
    """Colour images with one red pixel, or black images if `blank`."""

    def __init__(self, blank=False):
        super().__init__()
        self.blank = blank

    def observation_space(self, agent):
        return spaces.Box(0, 255, (400, 300, 3), np.uint8)

    def observe(self, agent):
        image = np.zeros((400, 300, 3), np.uint8)
        image[self.random.integers(400), self.random.integers(300), 0] = 0 if self.blank else 255
        return image
