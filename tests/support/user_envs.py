"""Environments in each API that users write. Several are deterministic, so that a test can list each expected step."""

import os
import random
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv
from toy_envs import Toy


class Scripted(Toy):
    """Follows `steps`, each a dict that names the agents that are observed, rewarded, masked, terminated, truncated or listed.

    An observation is the time, so a frame identifies its step. In a step that has "echo", each reward is 10 plus the action.
    """

    def __init__(self, steps):
        super().__init__()
        self.script = steps

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,), np.float32)

    def read_step(self):
        entry = self.script[self.time]
        self.agents = list(entry.get("listed", "ab"))
        observations = {agent: np.array([self.time + 1], np.float32) for agent in entry.get("observed", "ab")}
        return entry, observations, {agent: {"action_mask": [0, 0, 0]} for agent in entry.get("masked", "")}

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.read_step()[1:]

    def step(self, actions):
        self.time += 1
        entry, observations, infos = self.read_step()
        rewards = {agent: 10 + action for agent, action in actions.items()} if entry.get("echo") else entry.get("rewards", {})
        terminated, truncated = (dict.fromkeys(entry.get(kind, []), True) for kind in ("terminated", "truncated"))
        return observations, rewards, terminated, truncated, infos


class Relay(AECEnv):
    """Three agents act in turn, and an action rewards the previous agent. `b` terminates at time 2, and the time limit is 5."""

    metadata = {"name": "relay"}
    possible_agents = ["a", "b", "c"]

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return np.array([self.time + 1], np.float32)

    def render(self):
        return np.full((8, 8, 3), self.time, np.uint8)

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.agent_selection, self.previous_agent = list("abc"), 0, "a", "c"
        self.rewards, self._cumulative_rewards = dict.fromkeys("abc", 0), dict.fromkeys("abc", 0)
        self.terminations, self.truncations = dict.fromkeys("abc", False), dict.fromkeys("abc", False)
        self.infos = {agent: {} for agent in "abc"}

    def step(self, action):
        acting_agent = self.agent_selection
        if self.terminations[acting_agent] or self.truncations[acting_agent]:
            return self._was_dead_step(action)
        self.time += 1
        self.rewards = {agent: self.time * (agent == self.previous_agent) for agent in self.agents}
        self.previous_agent, self.agent_selection = (
            acting_agent,
            self.agents[(self.agents.index(acting_agent) + 1) % len(self.agents)],
        )
        if self.time == 2:
            self.terminations["b"] = True
        self.truncations = dict.fromkeys(self.agents, self.time == 5)
        self._deads_step_first()


class Pair(gymnasium.Env):
    """Tuples of spaces. With a list of rewards it is a team of two, and with one reward a single agent."""

    observation_space = spaces.Tuple([spaces.Box(0, 9, (1,)), spaces.Discrete(2)])
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])

    def __init__(self, team=True):
        self.team = team

    def reset(self, seed=None, options=None):
        self.time = 0
        return (np.zeros(1, np.float32), 0), {}

    def step(self, actions):
        self.time += 1
        first, second = actions
        observations = (np.full(1, self.time, np.float32), 1)
        if self.team:
            return observations, [first, 10 * second], [self.time == 1, False], self.time == 3, {}
        return observations, first + 10 * second, False, self.time == 3, {}


gymnasium.register("Pair-v0", entry_point=Pair)


class Dice(Toy):
    """Observes numbers from a global generator, or with `source="system"` from one that cannot be seeded."""

    def __init__(self, source="numpy"):
        super().__init__(length=7)
        self.source = source
        self.initial_sample = np.random.rand()

    def observe(self, agent):
        import torch

        samplers = {"numpy": np.random.randn, "python": random.random, "torch": lambda: torch.rand(()).item()}
        samplers["system"] = lambda: int.from_bytes(os.urandom(2)) / 2**16
        return np.array([samplers[self.source](), samplers[self.source](), self.initial_sample], np.float32)


class Hanging(Toy):
    """From step `after` on, a step creates a file in `directory` that is named for its process id, and sleeps `seconds`."""

    def __init__(self, directory, after, seconds):
        super().__init__()
        self.directory, self.after, self.seconds = Path(directory), after, seconds

    def step(self, actions):
        if self.steps >= self.after:
            (self.directory / str(os.getpid())).touch()
            time.sleep(self.seconds)
        return super().step(actions)


class Faulty(Toy):
    """Violates the API as `fault` selects."""

    def reset(self, seed=None, options=None):
        result = super().reset(seed)
        return result[0] if self.fault == "old_reset" else result

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = super().step(actions)
        match self.fault:
            case "old_step":
                return observations, rewards, terminated, infos
            case "two_rewards":
                rewards["a"] = np.array([1.0, 2.0])
            case "one_reward":
                rewards = 1.0
            case "short":
                observations["b"] = observations["b"][:2]
            case "package":
                import a_package_that_is_not_installed  # noqa: F401
        return observations, rewards, terminated, truncated, infos


class Configurable(Toy):
    """Has the spaces and the observation in `case`, which a test sets. Its spaces are defined only after a reset."""

    case = {}

    def reset(self, seed=None, options=None):
        self.active_case = self.case
        return super().reset(seed)

    def observation_space(self, agent):
        return self.active_case.get(f"space_of_{agent}", self.active_case["space"])

    def action_space(self, agent):
        return self.active_case.get("actions", spaces.Discrete(3))

    def observe(self, agent):
        return self.active_case.get(f"observation_of_{agent}", self.active_case["observation"])

    def reward(self, agent, action):
        return np.array([1.0])


class Colours(Toy):
    """The agents take turns to name the plane that is set in the far corner of a small grid. Rewards are a step late."""

    def __init__(self):
        super().__init__(length=6)

    def observation_space(self, agent):
        return spaces.Dict(grid=spaces.Box(0, 1, (3, 7, 7), np.float32), time=spaces.Discrete(7))

    def make_observations(self):
        self.cue, grid = self.random.integers(3), np.zeros((3, 7, 7), np.float32)
        grid[self.cue, -1, -1] = 1
        return {"ab"[self.time % 2]: {"grid": grid, "time": self.time}}

    def reset(self, seed=None, options=None):
        self.random, self.agents, self.time, self.delayed_rewards = np.random.default_rng(seed), ["a", "b"], 0, {}
        return self.make_observations(), {}

    def step(self, actions):
        rewards, self.delayed_rewards = (
            self.delayed_rewards,
            {agent: float(action == self.cue) for agent, action in actions.items()},
        )
        self.time += 1
        is_done = self.time == self.length
        return self.make_observations(), rewards | (self.delayed_rewards if is_done else {}), {"__all__": is_done}, {}, {}
