"""Level-Based Foraging, with all environments stepped as one array. The library itself still generates each episode.

Shapes: N environments, A agents, F food items. An entity is a row, a column and a level, and eaten food has level 0.
"""

import hashlib
import re
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decentralised_ppo.games.interface import Games, GameSpec, Step, derive_seed
from decentralised_ppo.games.registry import open_env

ENV_ID = re.compile(r"lbforaging:Foraging(-2s)?-\d+x\d+-\d+p-\d+f(-coop)?-v3")
SOURCE_NAMES, SOURCE_HASH = ("__init__.py", "foraging/environment.py"), "3537d08ecdbfb69d"  # of lbforaging 2.0.0
MOVES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1], [0, 0]])  # by action
LOAD_ACTION = 5
UNSEEN_ENTITY = np.array([-1, -1, 0])
STATE_NAMES = "seeds", "episode_indices", "step_counts", "players", "food", "initial_food_levels"


def has_known_source() -> bool:
    """Whether the installed library has the rules that this module repeats. Researchers often edit it in place."""
    module_spec = find_spec("lbforaging")
    paths = [Path(module_spec.origin).parent / name for name in SOURCE_NAMES] if module_spec and module_spec.origin else []
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest().startswith(SOURCE_HASH)


def make_foraging_env(spec: GameSpec) -> Foraging | None:
    """Return None for another environment, or for settings that need the library's own steps."""
    has_default_rules = spec.frame_skip == 1 and spec.adapter_rules > 1 and spec.composite_spaces != "single"
    is_supported = ENV_ID.fullmatch(spec.env_id) and has_default_rules and not (spec.env_kwargs or spec.pixels)
    return Foraging(spec) if is_supported and has_known_source() else None


def list_visible(entities: np.ndarray, is_visible: np.ndarray) -> np.ndarray:
    """Move the visible ones of `entities` [A, N, count, 3] to the front, in order, and blank the others."""
    order = np.argsort(~is_visible, axis=-1, kind="stable")[..., None]
    return np.take_along_axis(np.where(is_visible[..., None], entities, UNSEEN_ENTITY), order, axis=2)


class Foraging(Games):
    """Its steps equal those of the library under `EnvAdapter`, for the same seeds and actions."""

    take_turns = True  # as under the adapter, which decides the layout of a learner's buffers

    def __init__(self, spec: GameSpec) -> None:
        self.spec, self.library_env = spec, open_env(spec.env_id, {}).unwrapped
        num_envs, agent_count = spec.num_envs, self.library_env.n_agents
        self.agents, self.num_actions = [f"agent_{index}" for index in range(agent_count)], [len(MOVES)] * agent_count
        self.seeds, self.episode_indices, self.step_counts, self.initial_food_levels = np.zeros((4, num_envs), int)
        self.players = np.zeros((num_envs, agent_count, 3), int)
        self.food = np.zeros((num_envs, self.library_env.max_num_food, 3), int)  # sorted by row and column
        indices = range(agent_count)
        self.player_orders = np.array([[own, *(other for other in indices if other != own)] for own in indices])  # [A, A]

    def reset(self, seeds: list[int]) -> Step:
        self.seeds[:], self.episode_indices[:] = seeds, -1
        self.players[:] = UNSEEN_ENTITY
        return self.finish_step(np.zeros(self.players.shape[:2]), np.ones(len(seeds), bool))

    def start_episode(self, env_index: int) -> None:
        env = self.library_env
        for player, (row, column, _) in zip(env.players, self.players[env_index].tolist()):
            player.position = row, column  # the library spawns nobody where a player ended the last episode
        self.episode_indices[env_index] += 1
        env.reset(seed=derive_seed(int(self.seeds[env_index]), int(self.episode_indices[env_index])))
        self.read_library_env(env_index, env)

    def read_library_env(self, env_index: int, env: Any) -> None:
        self.players[env_index] = [(*player.position, player.level) for player in env.players]
        rows, columns = env.field.nonzero()  # a small grid may have room for fewer than F
        self.food[env_index] = UNSEEN_ENTITY
        self.food[env_index, : len(rows)] = np.transpose([rows, columns, env.field[rows, columns]])
        self.initial_food_levels[env_index], self.step_counts[env_index] = env._food_spawned, env.current_step

    def compute_food_distances(self, positions: np.ndarray) -> np.ndarray:
        """[N, A, 2] to the Manhattan distances [N, A, F]."""
        return np.abs(positions[:, :, None] - self.food[:, None, :, :2]).sum(-1)

    def move_players(self, actions: np.ndarray) -> None:
        """A move fails if it leaves the grid, enters food, or has the same target as another player's action."""
        positions = self.players[..., :2]
        targets = (positions + MOVES[actions]).clip(0, self.library_env.rows - 1)
        enters_food = ((self.compute_food_distances(targets) == 0) & (self.food[:, None, :, 2] > 0)).any(-1)
        targets[enters_food] = positions[enters_food]
        is_alone = (targets[:, :, None] == targets[:, None]).all(-1).sum(-1) == 1
        positions[is_alone] = targets[is_alone]

    def load_food(self, actions: np.ndarray) -> np.ndarray:
        """Adjacent players eat an item if their levels reach its level. Return each one's share of the reward [N, A]."""
        is_loading = (actions == LOAD_ACTION)[..., None] & (self.compute_food_distances(self.players[..., :2]) == 1)
        player_levels, food_levels = is_loading * self.players[..., 2:], self.food[..., 2]  # [N, A, F] and [N, F]
        total_levels = player_levels.sum(1)
        eaten_levels = food_levels * (total_levels >= food_levels)
        food_levels -= eaten_levels
        divisors = np.maximum(total_levels * self.initial_food_levels[:, None], 1)
        return (player_levels * eaten_levels[:, None] / divisors[:, None]).sum(-1)

    def observe(self) -> list[np.ndarray]:
        """Each agent sees the food, itself and the others, from the corner of its field of view."""
        sight = self.library_env.sight
        centres = self.players.swapaxes(0, 1)[:, :, None] * (1, 1, 0)  # [A, N, 1, 3]
        corners = np.maximum(centres - sight, 0)
        sees_food = (np.abs(self.food - centres)[..., :2].max(-1) <= sight) & (self.food[..., 2] > 0)
        players = self.players[:, self.player_orders].swapaxes(0, 1) - corners
        # Near the top or the left edge, the library lets an agent see players beyond its sight.
        sees_player = ((players[..., :2] >= 0) & (players[..., :2] <= 2 * sight)).all(-1)
        entities = np.concatenate([list_visible(self.food - corners, sees_food), list_visible(players, sees_player)], 2)
        return list(entities.reshape(*entities.shape[:2], -1).astype(np.float32, order="C"))

    def finish_step(self, rewards: np.ndarray, done: np.ndarray) -> Step:
        for env_index in np.flatnonzero(done).tolist():
            self.start_episode(env_index)
        masks = list(np.ones((len(self.agents), len(done), len(MOVES)), bool))
        return Step.from_shared_episode(self.observe(), rewards.astype(np.float32), done)._replace(masks=masks).to(self.device)

    def step(self, actions: Tensor) -> Step:
        action_array = actions.cpu().numpy()
        self.move_players(action_array)
        rewards = self.load_food(action_array)
        self.step_counts += 1
        is_timeout = self.step_counts >= self.library_env._max_episode_steps  # which the library reports as a termination
        return self.finish_step(rewards, is_timeout | ~self.food[..., 2].any(1))

    def state(self) -> Any:
        return {name: torch.tensor(getattr(self, name)) for name in STATE_NAMES}

    def restore(self, state: Any) -> bool:
        if not isinstance(state, dict):
            return self.restore_adapter_state(state)
        for name in STATE_NAMES:
            getattr(self, name)[:] = state[name].cpu().numpy()
        return True

    def restore_adapter_state(self, state: Any) -> bool:
        """Replay the episodes of a run that began with the library's own steps, and take over from there."""
        from decentralised_ppo.games.adapters.sync_vector_env import SyncVectorEnv

        with closing(SyncVectorEnv(self.spec)) as adapted:
            if not adapted.restore(state):
                return False
            for env_index, env in enumerate(adapted.shard.envs):
                self.seeds[env_index], self.episode_indices[env_index] = env.seed, env.episodes[-1].index
                self.read_library_env(env_index, env.wrapper.unwrapped)
        return True
