"""Environments with the habits of real simulators. Each class is one kind of habit, and its `shape` selects a variant."""

import ctypes
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import threading
import time
from collections import deque
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

LENGTH = 4


class Clock(ParallelEnv):
    """Two agents observe the time, and each one's reward is its action. An episode terminates after `LENGTH` steps."""

    metadata = {"name": "clock"}
    possible_agents = ["a", "b"]

    def __init__(self, shape=None, directory=".", render_mode=None):
        self.shape, self.directory = shape, Path(directory)

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return [self.time]

    def get_info(self, agent):
        return {}

    def get_reward(self, agent, action):
        return 1e30 if self.shape == "huge_reward" else float(action)

    def advance_time(self):
        self.time += 1

    def is_terminated(self, agent):
        return self.time >= LENGTH

    def is_truncated(self, agent):
        return False

    def render(self):
        return np.full((8, 8, 3), self.observe("a")[0], np.uint8)

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.seed = list(self.possible_agents), 0, seed
        return {agent: self.observe(agent) for agent in self.agents}, {agent: self.get_info(agent) for agent in self.agents}

    def step(self, actions):
        rewards = {agent: self.get_reward(agent, action) for agent, action in actions.items()}
        self.advance_time()
        methods = self.observe, self.is_terminated, self.is_truncated, self.get_info
        observations, terminated, truncated, infos = ({agent: method(agent) for agent in self.agents} for method in methods)
        self.agents = [agent for agent in self.agents if not (terminated[agent] or truncated[agent])]
        return observations, rewards, terminated, truncated, infos


class Turns(AECEnv):
    """Move number t, from 1 to `LENGTH`, earns its mover t. The last one also gives both agents 100."""

    metadata = {"name": "turns"}
    possible_agents = ["a", "b"]
    observation_space, action_space = Clock.observation_space, Clock.action_space

    def __init__(self, shape=None):
        self.shape = shape

    def observe(self, agent):
        return [self.time]

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.time = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards = dict.fromkeys("ab", 0), dict.fromkeys("ab", 0)
        self.terminations, self.truncations = dict.fromkeys("ab", False), dict.fromkeys("ab", False)
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.time, self.action = self.time + 1, action
        bonus = 100 * (self.time == LENGTH)
        earned = {agent: self.time * (agent == mover) + bonus for agent in "ab"}
        if self.shape != "never_zeroed":
            self._cumulative_rewards[mover] = 0
        for agent in "ab" * (self.shape != "rewards_only"):
            self._cumulative_rewards[agent] += earned[agent]
        if self.shape == "stale_rewards":
            self.rewards[mover] = earned[mover]
        elif self.shape == "bonus_in_last":
            self.rewards = {agent: reward - bonus for agent, reward in earned.items()}
        elif self.shape != "last_only":
            self.rewards = earned
        self.terminations = dict.fromkeys("ab", self.time == LENGTH)
        self.infos[mover] = {"last_move": self.time}
        self.agent_selection = "ab"[self.time % 2]


class TurnsWithOwnLast(Turns):
    """Only its own `last` gives the rewards, and it doubles them."""

    def last(self, observe=True):
        observation, reward, *others = super().last(observe)
        return observation, 2 * reward, *others


class TurnsWithMask(Turns):
    def action_masks(self):
        return np.arange(3) == self.time % 3


class Undeclared(Clock):
    def reset(self, seed=None, options=None):
        self.possible_agents = ["a", "b"]
        if seed != 1:
            self.possible_agents = {"more": ["a", "b", "c"], "fewer": ["b"], "reordered": ["b", "a"]}.get(self.shape, "ab")
        return super().reset(seed)

    def advance_time(self):
        super().advance_time()
        if self.shape == "spawned" and self.time == 2:
            self.agents.append("c")


class Autoreset(Clock):
    """`a` terminates at time 2. The step that ends `b` also resets, unless `a` is only taking over from it."""

    def is_terminated(self, agent):
        return self.time == 2 if agent == "a" else self.time == LENGTH and self.shape != "truncated"

    def is_truncated(self, agent):
        return self.time == LENGTH and self.shape == "truncated"

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = super().step(actions)
        if not self.agents and self.shape == "handover":
            self.agents, observations = ["a"], {"a": [self.time]}
        elif not self.agents:
            final_observation = observations["b"]
            observations, infos = self.reset()
            infos["b"] = {"final_obs": final_observation, "final_info": {"time": LENGTH}}
        return observations, rewards, terminated, truncated, infos


class MaskMethods(Clock):
    """At time t, `a` may take only action t mod 3, and `b`, which has two actions, only t mod 2."""

    def __init__(self, shape):
        super().__init__(shape)
        name, method = {
            "dict": ("action_masks", lambda: {agent: self.get_mask(agent) for agent in self.agents}),
            "list": ("action_masks", lambda: [self.get_mask("a"), self.get_mask("b")]),
            "flat": ("action_masks", lambda: np.concatenate([self.get_mask("a"), self.get_mask("b")])),
            "by_agent": ("action_masks", self.get_mask),
            "padded": ("get_avail_actions", lambda: np.array([self.get_mask("a"), [*self.get_mask("b"), 0]], int)),
            "by_index": ("get_avail_agent_actions", lambda index: self.get_mask("ab"[index]).tolist()),
        }[shape]
        setattr(self, name, method)

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "a" else 2)

    def get_mask(self, agent):
        count = self.action_space(agent).n
        return np.arange(count) == self.time % count


class NestedActions(Clock):
    """An illegal action raises an error."""

    CASES = {
        "dict": (spaces.Dict(move=spaces.Discrete(3), tool=spaces.Discrete(2)), {"move": [1, 0, 1], "tool": [0, 1]}),
        "tuple": (spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)]), ([0, 1], [2, 0])),
        "binary": (spaces.MultiBinary(3), [1, 2, 0]),
        "heads": (spaces.MultiDiscrete([70, 80]), (np.arange(70) == 5, np.arange(80) > 77)),
        "hybrid": (spaces.Dict(gear=spaces.Discrete(2), force=spaces.Box(-1, 1, (2,))), {"gear": [0, 1]}),
    }

    def action_space(self, agent):
        return self.CASES[self.shape][0]

    def get_info(self, agent):
        return {"action_mask": self.CASES[self.shape][1]}

    def get_reward(self, agent, action):
        assert self.action_space(agent).contains(action)
        match self.shape:
            case "dict":
                assert action["move"] != 1 and action["tool"] == 1
            case "tuple":
                assert action[0] == 1 and action[1][1] == 0
            case "binary":
                assert action[0] == 1 and action[2] == 0
            case "heads":
                assert action[0] == 5 and action[1] > 77
            case "hybrid":
                assert action["gear"] == 1
        return 1.0


class Composite(gymnasium.Env):
    """Spaces of two parts, which observe 1 and 2. The one reward is the first action plus ten times the second."""

    def __init__(self, shape="tuple", n_agents=None, dict_reward=False):
        self.shape, self.n_agents, self.dict_reward = shape, n_agents, dict_reward
        observation_parts, action_parts = [spaces.Box(0, 9, (1,))] * 2, [spaces.Discrete(2), spaces.Discrete(3)]
        self.observation_space, self.action_space = spaces.Tuple(observation_parts), spaces.Tuple(action_parts)
        self.observation, self.keys = ([1], [2]), (0, 1)
        if shape == "multi_discrete":
            self.action_space = spaces.MultiDiscrete([2, 3])
        if shape == "dict":
            self.keys = ("left", "right")
            self.observation_space = spaces.Dict(dict(zip(self.keys, observation_parts)))
            self.action_space = spaces.Dict(dict(zip(self.keys, action_parts)))
            self.observation = dict(zip(self.keys, self.observation))

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        reward = float(action[self.keys[0]] + 10 * action[self.keys[1]])
        info = {"won": True, "health": [1, 2]}
        return (
            self.observation,
            dict.fromkeys(self.keys, reward) if self.dict_reward else reward,
            self.time == LENGTH,
            False,
            info,
        )


class MaskedSingle(Composite):
    def action_masks(self):
        return [True, False, False, False, True]


gymnasium.register("MaskedSingle-v0", entry_point=MaskedSingle, max_episode_steps=9)


class Metrics(Clock):
    """`a` ends at time 2, and `b` is truncated. The state is the time and the seed's parity."""

    def is_terminated(self, agent):
        return agent == "a" and self.time == 2

    def is_truncated(self, agent):
        return self.time == LENGTH + self.seed % 2

    def get_info(self, agent):
        if self.shape == "many":
            return {f"key_{index}": index for index in range(1000)}
        info = {"time": self.time, "won": np.bool_(agent == "b"), "name": agent, "path": [1, 2, 3], "nan": np.nan}
        return info | ({"episode": {"seed": np.array([self.seed])}} if agent == "b" else {})

    def state(self):
        return {"time": self.time, "grid": np.full((1, 2), self.seed % 2)}


_simulation = {"time": 0, "is_open": False}
_licence = threading.Lock()


class SharedSimulator(Clock):
    """Its instances share their time, or a second one cannot be opened beside the first."""

    class_time = 0

    def __init__(self, shape, render_mode=None):
        super().__init__(shape)
        if shape == "refuses" and os.environ.setdefault("SIMULATOR_OWNER", str(id(self))) != str(id(self)):
            raise RuntimeError("a simulation is already open")
        if shape == "crashes" and not _licence.acquire(blocking=False):
            os._exit(9)
        if shape == "blocks":
            _licence.acquire()

    def get_time(self):
        return int(os.environ["SIMULATOR_TIME"]) if self.shape == "hidden" else self.get_visible_time()

    def get_visible_time(self):
        return {"global": _simulation["time"], "class": SharedSimulator.class_time}.get(self.shape, self.own_time)

    def set_time(self, value):
        self.own_time = value
        if self.shape == "global":
            _simulation["time"] = value
        elif self.shape == "class":
            SharedSimulator.class_time = value
        elif self.shape == "hidden":
            os.environ["SIMULATOR_TIME"] = str(value)

    time = property(get_time, set_time)


class LibcRandom(Clock):
    """Compiled code holds the state: the C library's one generator."""

    def reset(self, seed=None, options=None):
        ctypes.CDLL(None).srand(seed)
        return super().reset(seed)

    def observe(self, agent):
        return [ctypes.CDLL(None).rand() % 256]


class Subprocesses(Clock):
    """Runs a simulator that ends by itself after a minute, and names a file in `directory` for it until it is stopped."""

    def __init__(self, shape, directory):
        super().__init__(shape, directory)
        self.start_simulator()

    def start_simulator(self):
        if self.shape == "multiprocessing":
            self.process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            self.process.start()
        else:
            self.process = subprocess.Popen(["sleep", "60"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.pid = self.process.pid
        (self.directory / str(self.pid)).touch()

    def stop_simulator(self):
        self.process.terminate()
        self.process.join() if self.shape == "multiprocessing" else self.process.wait()
        (self.directory / str(self.pid)).unlink()

    def reset(self, seed=None, options=None):
        if self.shape in ("restart", "multiprocessing"):
            self.stop_simulator()
            self.start_simulator()
        return super().reset(seed)

    def advance_time(self):
        assert self.process.is_alive() if self.shape == "multiprocessing" else self.process.poll() is None
        super().advance_time()

    def close(self):
        if self.shape == "close_hangs":
            (self.directory / f"closing_{self.pid}").touch()
            time.sleep(60)
        elif self.shape != "never_stopped":
            self.stop_simulator()


_episode_count = 0


class Schedule:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


def make_counter():
    count = 0

    def increment_count():
        nonlocal count
        count += 1
        return count

    return increment_count


class Curriculum(Clock):
    """Rewards are multiplied by a level. With `delay`, it stays at 1 for that many episodes, and no replay shows it."""

    class_count = 0

    def __init__(self, shape, delay=0):
        super().__init__(shape)
        self.delay, self.count, self.schedule, self.increment_count = delay, 0, Schedule(), make_counter()
        self.history, self.visits, self.rng = deque(), np.zeros(2), random.Random(0)
        self.alias, self.schedules = self.history, []
        self.levels = (level for level in itertools.count()) if shape == "generator" else None

    def advance_level(self):
        global _episode_count
        match self.shape:
            case "attribute":
                self.count += 1
                return self.count
            case "object":
                self.schedule.count += 1
                return self.schedule.count
            case "containers":
                self.history.append(self.rng.randrange(2))
                self.visits[self.history[-1]] += 1
                return len(self.alias) + self.visits[0]
            case "closure":
                return self.increment_count()
            case "class":
                Curriculum.class_count += 1
                return Curriculum.class_count
            case "global":
                _episode_count += 1
                return _episode_count
            case "generator":
                return next(self.levels)
            case "new_objects":
                self.schedules.append(Schedule())
                return len(self.schedules)

    def reset(self, seed=None, options=None):
        self.scale = 1 + (self.advance_level() > self.delay) * self.advance_level()
        self.start_time = time.time()
        return super().reset(seed)

    def get_reward(self, agent, action):
        return float(self.scale * (1 + action))


class DataFiles(Clock):
    """Reads `directory`/config.json and one level for each episode, and writes a log, a pid file and a cache."""

    def __init__(self, directory, map_file=None, log_file=None):
        super().__init__(directory=directory)
        self.config = json.loads((self.directory / "config.json").read_text())
        (self.directory / "pid").write_text(str(os.getpid()))
        assert (self.directory / "pid").read_text()
        if not (cache := self.directory / "distances.npy").exists():
            np.save(cache, np.arange(3))
        self.distances = np.load(cache)

    def reset(self, seed=None, options=None):
        self.level = (self.directory / "level_1.txt").read_text()
        with (self.directory / "episodes.txt").open("a") as log:
            log.write(f"{seed}\n")
        return super().reset(seed)
