"""`lee_pong` and `lee_space_invaders`: Atari RAM as Lee, Subramanian and Crowley (2021) preprocess it, in their appendix A."""

import importlib
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from pettingzoo import ParallelEnv

from decentralised_ppo.games.roms import get_rom_directory

FRAME_SKIP = 4
PARTNER_BONUS = 200  # exceeds all that a player can score in one frame: the mother ship gives 100 in this mode


class PreprocessedAtari(ParallelEnv):
    """Atari RAM with initial no-ops, sticky actions, frame skip, reward clipping and a time limit of `max_steps`."""

    metadata = {"name": "prepared_atari", "render_modes": ["rgb_array"], "render_fps": 60 // FRAME_SKIP}

    def __init__(self, name: str, noop_count: int, sticky: float = 0.25, max_steps: int = 200, **kwargs: Any) -> None:
        if not (0 <= sticky < 1 and max_steps >= 1):
            raise ValueError(f"sticky must be from 0 to below 1 and max_steps 1 or more, not {sticky} and {max_steps}")
        kwargs.setdefault("auto_rom_install_path", get_rom_directory())
        self.env = importlib.import_module(f"pettingzoo.atari.{name}.{name}").parallel_env(obs_type="ram", **kwargs).unwrapped
        self.ale, self.possible_agents = self.env.ale, self.env.possible_agents
        self.sticky, self.max_steps = sticky, max_steps
        self.random = np.random.default_rng()  # checkpoints store its state under this attribute's name
        self.action_mapping = np.asarray(self.env.action_mapping, np.int32)
        # No seed changes the no-op frames, so their result is cached: emulating them would take a third of the run time.
        self.ale.reset_game()
        for _ in range(noop_count):
            self.ale.act(np.zeros(len(self.possible_agents), np.int32))
        self.initial_state, self.initial_observation = self.ale.cloneSystemState(), self.read_ram()

    def observation_space(self, agent: str) -> Box:
        return Box(0, 1, (128,), np.float32)

    def action_space(self, agent: str) -> Any:
        return self.env.action_space(agent)

    def read_ram(self) -> np.ndarray:
        return self.ale.getRAM() / np.float32(255)

    def compute_rewards(self, scores: np.ndarray) -> np.ndarray:
        """Convert the `scores` of a step's frames [frames, A] to its unclipped rewards [A]."""
        return scores.sum(0)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.ale.restoreSystemState(self.initial_state)  # getRAM is stale until the next frame, hence initial_observation
        self.agents, self.step_count = list(self.possible_agents), 0
        self.ale_actions = np.zeros(len(self.agents), np.int32)
        return dict.fromkeys(self.agents, self.initial_observation), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        agents, scores = self.agents, []
        requested = self.action_mapping[[actions[agent] for agent in agents]]
        for repeats in self.random.random((FRAME_SKIP, len(agents))) < self.sticky:  # drawn for each frame and each agent
            self.ale_actions = np.where(repeats, self.ale_actions, requested)
            scores.append(self.ale.act(self.ale_actions))
            if terminated := bool(self.ale.game_over()):
                break
        self.step_count += 1
        truncated = self.step_count >= self.max_steps
        self.agents = [] if terminated or truncated else agents
        rewards = dict(zip(agents, self.compute_rewards(np.array(scores)).clip(-1, 1).tolist()))
        observations = dict.fromkeys(agents, self.read_ram())
        infos: dict[str, Any] = {agent: {} for agent in agents}
        return observations, rewards, dict.fromkeys(agents, terminated), dict.fromkeys(agents, truncated), infos

    def render(self) -> Any:
        return self.env.render()


class SpaceInvaders(PreprocessedAtari):
    """Cooperative: a hit on the partner gives no bonus. Each gets both scores, or with `reward="individual"` its own."""

    def __init__(self, reward: str = "team", **kwargs: Any) -> None:
        if reward not in ("team", "individual"):
            raise ValueError(f"reward must be team or individual, not {reward!r}")
        super().__init__("space_invaders", noop_count=130, **kwargs)
        self.shares_reward = reward == "team"

    def compute_rewards(self, scores: np.ndarray) -> np.ndarray:
        rewards = (scores % PARTNER_BONUS).sum(0)
        return np.full_like(rewards, rewards.sum()) if self.shares_reward else rewards


class Pong(PreprocessedAtari):
    """Competitive. The first player has the right-hand paddle and the first serve."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("pong", noop_count=60, **kwargs)
