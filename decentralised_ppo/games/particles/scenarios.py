"""Each scenario's observations and rewards. Its keyword arguments are mpe2's, under mpe2's names.

Only Spread is ever stepped on a GPU, so the others use NumPy freely. Shapes are those of world.py.
"""

from itertools import cycle
from typing import Any

import numpy as np

from decentralised_ppo.games.particles.arrays import Array, Backend
from decentralised_ppo.games.particles.visibility import Visibility
from decentralised_ppo.games.particles.world import DIRECTIONS, Agent, Landmark, World

BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#999999"
TEAM_COLOURS = (BLUE, ORANGE, GREEN, "#cc79a7", "#56b4e9", RED)
GOAL_COLOURS = (RED, GREEN, BLUE)


def encode_one_hot(indices: np.ndarray, size: int) -> np.ndarray:
    """[A, N] to [A, size, N]. NO_MESSAGE becomes all zeros."""
    return indices[:, None] == np.arange(size)[:, None]


class Spread(World):
    """Agents cover as many landmarks as there are agents, and avoid each other."""

    agents_collide = True
    own_collisions = 0
    SUCCESS_DISTANCE = 0.1  # the distance within which a landmark counts towards success

    def __init__(
        self,
        backend: Backend,
        num_envs: int,
        *,
        N: int = 2,  # noqa: N803
        local_ratio: float = 0.5,
        curriculum: bool = False,
        terminate_on_success: bool = False,
        **visibility: Any,
    ) -> None:
        agents = [Agent(f"agent_{index}", 0.15, colour) for index, colour in zip(range(N), cycle(TEAM_COLOURS))]
        super().__init__(backend, num_envs, agents, [Landmark(0.05)] * N)
        self.visibility, self.terminate_on_success = Visibility(**visibility), terminate_on_success
        self.distance_cost = 1 - local_ratio
        self.collision_cost = 0 if curriculum else local_ratio  # training never leaves a curriculum's first stage
        self.base_reward = backend.from_numpy(np.full(num_envs, -float(self.collision_cost * self.own_collisions)))
        neighbour_count = self.visibility.num_agent_neighbors if self.visibility.sorts_agents else None
        self.empty_messages = backend.from_numpy(np.zeros((N, 2 * (neighbour_count or N - 1), num_envs)))  # an unused channel

    def compute_landmark_distances(self) -> Array:  # [L, N]: from each landmark to its nearest agent
        return self.backend.reduce_min(self.distances[self.to_landmarks], 0)

    def observe(self) -> list[list[Array]]:
        return [[self.velocity, self.position, self.visibility.observe_offsets(self), self.empty_messages]]

    def compute_rewards(self) -> Array:
        shared = self.backend.add_scaled(self.base_reward, self.compute_landmark_distances().sum(0), -self.distance_cost)
        collisions = (self.distances[self.to_agents] < self.contact_distances).sum(1)
        return self.backend.add_scaled(shared, collisions, -self.collision_cost)

    def has_succeeded(self) -> np.ndarray | np.bool_:
        return (self.compute_landmark_distances() < self.SUCCESS_DISTANCE).all(0) if self.terminate_on_success else np.False_


class SpreadV2(Spread):
    """The dissertation's version: each agent collides with itself, and velocity is updated before position."""

    own_collisions = 1
    velocity_first = True


class ContinuousSpread(Spread):
    """Spread with `continuous_actions`: a head for the force in each of `DIRECTIONS`, with `bin_count` levels from 0 to 1."""

    action_shape = (len(DIRECTIONS),)

    def __init__(self, backend: Backend, num_envs: int, bin_count: int, **kwargs: Any) -> None:
        super().__init__(backend, num_envs, **kwargs)
        self.num_actions = [bin_count] * len(self.agents)

    def compute_impulses(self, actions: Array) -> Array:  # [P, A, N] to [A, xy, N]
        return np.einsum("pan,apx->axn", actions / (self.num_actions[0] - 1), self.impulses)


class Reference(World):
    """Each of two agents knows the landmark that its partner has to reach, and can send one of ten messages."""

    num_goals = 2
    MESSAGE_COUNT = 10

    def __init__(self, backend: Backend, num_envs: int, *, local_ratio: float = 0.5) -> None:
        agents = [Agent(f"agent_{index}", 0.05, GREY, message_count=self.MESSAGE_COUNT) for index in range(2)]
        super().__init__(backend, num_envs, agents, [Landmark(0.05, colour) for colour in GOAL_COLOURS])
        self.costs = local_ratio * np.eye(2) + (1 - local_ratio) / 2  # [A, G]: its own goal, and the mean of the two

    def move(self, actions: Array) -> None:
        super().move(actions)
        self.messages[:] = actions // len(DIRECTIONS)

    def observe(self) -> list[list[Array]]:
        goal_colour = 0.25 + 0.5 * encode_one_hot(self.goals, len(self.landmarks))
        landmark_offsets = self.flatten_vectors(self.offsets[self.to_landmarks])
        return [[self.velocity, landmark_offsets, goal_colour, encode_one_hot(self.messages[::-1], self.MESSAGE_COUNT)]]

    def compute_rewards(self) -> Array:
        return -self.costs @ self.distances[self.other_agents, self.goals, np.arange(self.num_envs)]

    def get_colours(self) -> list[str]:
        return [GOAL_COLOURS[goal] for goal in self.goals[::-1, 0]] + list(GOAL_COLOURS)


class SpeakerListener(World):
    """A speaker that cannot move knows the landmark that a listener has to reach."""

    num_goals = 1
    MESSAGE_COUNT = 3

    def __init__(self, backend: Backend, num_envs: int) -> None:
        speaker = Agent("speaker_0", 0.075, GREY, move_count=1, message_count=self.MESSAGE_COUNT)
        agents = [speaker, Agent("listener_0", 0.075, GREY)]
        super().__init__(backend, num_envs, agents, [Landmark(0.04, colour) for colour in GOAL_COLOURS])

    def move(self, actions: Array) -> None:
        super().move(actions)
        self.messages[0] = actions[0]

    def observe(self) -> list[list[Array]]:
        speaker = [0.15 + 0.5 * encode_one_hot(self.goals, len(self.landmarks))]  # the goal's colour
        landmark_offsets = self.flatten_vectors(self.offsets[self.to_landmarks][1:])
        listener = [self.velocity[1:], landmark_offsets, encode_one_hot(self.messages[:1], self.MESSAGE_COUNT)]
        return [speaker, listener]

    def compute_rewards(self) -> Array:
        distance = self.distances[1, self.goals, np.arange(self.num_envs)]  # [1, N]
        return -(distance**2).repeat(2, 0)

    def get_colours(self) -> list[str]:
        return [GREY, GOAL_COLOURS[self.goals[0, 0]], *GOAL_COLOURS]


class Adversary(World):
    """N agents know which of N landmarks is the goal. They reach it without revealing it to one adversary."""

    num_goals = 1

    def __init__(self, backend: Backend, num_envs: int, *, N: int = 2, **visibility: Any) -> None:  # noqa: N803
        agents = [Agent("adversary_0", 0.15, RED), *(Agent(f"agent_{index}", 0.15, BLUE) for index in range(N))]
        super().__init__(backend, num_envs, agents, [Landmark(0.08)] * N)
        self.visibility = Visibility(**visibility)

    def observe(self) -> list[list[Array]]:
        offsets = self.visibility.observe_offsets(self)
        to_goal = self.offsets[1:, self.goals[0], :, np.arange(self.num_envs)].transpose(1, 2, 0)  # [A − 1, xy, N]
        return [[offsets[:1]], [to_goal, offsets[1:]]]

    def compute_rewards(self) -> Array:
        distances = self.distances[:, self.goals[0], np.arange(self.num_envs)]  # [A, N]
        rewards = -distances
        rewards[1:] = distances[0] - distances[1:].min(0)
        return rewards

    def get_colours(self) -> list[str]:
        colours = super().get_colours()
        colours[len(self.agents) + self.goals[0, 0]] = GREEN
        return colours


class Tag(World):
    """Predators, which mpe2 calls adversaries, chase faster prey around obstacles."""

    agents_collide = landmarks_collide = True
    CATCH_REWARD = 10

    def __init__(
        self,
        backend: Backend,
        num_envs: int,
        *,
        num_good: int = 1,
        num_adversaries: int = 3,
        num_obstacles: int = 2,
        curriculum: bool = False,
        terminate_on_success: bool = False,
        **visibility: Any,
    ) -> None:
        speed_scale = 0.5 if curriculum else 1  # of the prey; training never leaves a curriculum's first stage
        agents = [Agent(f"adversary_{index}", 0.075, RED, acceleration=3) for index in range(num_adversaries)]
        agents += [Agent(f"agent_{index}", 0.05, GREEN, acceleration=4 * speed_scale) for index in range(num_good)]
        super().__init__(backend, num_envs, agents, [Landmark(0.2, GREY, extent=0.9)] * num_obstacles)
        self.visibility, self.terminate_on_success = Visibility(**visibility), terminate_on_success
        self.predators, self.prey = slice(num_adversaries), slice(num_adversaries, None)
        self.prey_to_predators = self.prey, slice(num_obstacles, num_obstacles + num_adversaries)
        self.max_speed = np.array([1.0] * num_adversaries + [1.3 * speed_scale] * num_good)[:, None]  # [A, 1]
        self.is_prey = (self.other_agents >= num_adversaries)[..., None, None]  # [A, A − 1, 1, 1]
        # Only the prey's velocities are observed. Unless the slots are sorted by distance, the predators' are omitted.
        self.omitted_slots = (0, 0) if self.visibility.sorts_agents else (num_adversaries - 1, num_adversaries)

    def move(self, actions: Array) -> None:
        super().move(actions)
        self.velocity[:] *= (self.max_speed / np.maximum(self.backend.compute_norms(self.velocity), self.max_speed))[:, None]

    def find_catches(self) -> np.ndarray:  # [prey, predators, N] bool
        return self.distances[self.prey_to_predators] < self.contact_distances[self.prey_to_predators]

    def observe(self) -> list[list[Array]]:
        offsets = self.visibility.observe_offsets(self)
        velocities = self.visibility.select_visible_agents(self, self.velocity[self.other_agents] * self.is_prey)
        return [
            [self.velocity[team], self.position[team], offsets[team], self.flatten_vectors(velocities[team, omitted:])]
            for team, omitted in zip((self.predators, self.prey), self.omitted_slots)
        ]

    def compute_rewards(self) -> Array:
        losses = self.CATCH_REWARD * self.find_catches().sum(1)  # [prey, N]
        # Prey are penalised for leaving the screen: linearly from 0.9 to 1 along each axis, then exponentially, up to 10.
        extents = abs(self.position[self.prey])
        penalties = np.where(extents < 1, 10 * np.maximum(extents - 0.9, 0), np.exp(np.minimum(2 * extents - 2, np.log(10))))
        rewards = np.empty((len(self.agents), self.num_envs))
        rewards[self.predators] = losses.sum(0)
        rewards[self.prey] = -losses - penalties.sum(1)
        return rewards

    def has_succeeded(self) -> np.ndarray | np.bool_:
        return self.find_catches().any(1).all(0) if self.terminate_on_success else np.False_
