"""The physics that all particle environments share.

Shapes: N environments, A agents, L landmarks, G goals. N is the last axis, so that NumPy's inner loops are long.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from decentralised_ppo.games.particles.arrays import Array, Backend

FRAME_SECONDS = 0.1
VELOCITY_DECAY = 0.75  # from one frame to the next
CONTACT_FORCE = 100.0
CONTACT_SHARPNESS = 1000.0
DIRECTIONS = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
NO_MESSAGE = -1


class Agent(NamedTuple):
    name: str
    radius: float
    colour: str
    acceleration: float = 5.0
    move_count: int = len(DIRECTIONS)  # 1 if it can only stand still
    message_count: int = 1  # 1 if it cannot speak; an action is a message times `move_count`, plus a move


class Landmark(NamedTuple):
    radius: float
    colour: str = "black"
    extent: float = 1.0  # how far from the centre it may start, along each axis


class World:
    """N copies of one world, whose arrays are only written in place. A scenario adds observations and rewards."""

    num_goals = 0  # landmarks that are picked at the start of an episode
    agents_collide = False
    landmarks_collide = False  # with agents that collide
    action_shape: tuple[int, ...] = ()  # as `Games.action_shape`
    velocity_first = False  # whether an impulse moves an agent in the same frame

    def __init__(self, backend: Backend, num_envs: int, agents: Sequence[Agent], landmarks: Sequence[Landmark]) -> None:
        self.backend, self.num_envs = backend, num_envs
        self.agents, self.landmarks = agents, landmarks
        self.num_actions = [agent.move_count * agent.message_count for agent in agents]
        entities: list[Agent | Landmark] = [*agents, *landmarks]
        self.radii = np.array([entity.radius for entity in entities])
        self.extents = np.array([1.0] * len(agents) + [landmark.extent for landmark in landmarks])

        self.state = backend.from_numpy(np.zeros((len(entities) + len(agents), 2, num_envs)))  # positions, then velocities
        self.goals = np.zeros((self.num_goals, num_envs), int)  # [G, N]
        self.messages = np.full((len(agents), num_envs), NO_MESSAGE)  # [A, N]: each agent's latest message

        # The entities around an agent, in the order of its observation: the landmarks, and then the other agents.
        agent_indices, slots = np.arange(len(agents))[:, None], np.arange(len(agents) - 1)
        self.other_agents = slots + (slots >= agent_indices)  # [A, A − 1]
        neighbours = np.hstack([np.tile(np.arange(len(agents), len(entities)), (len(agents), 1)), self.other_agents])
        self.agent_indices, self.neighbours = backend.from_numpy(agent_indices), backend.from_numpy(neighbours)
        self.offsets = backend.from_numpy(np.zeros((*neighbours.shape, 2, num_envs)))  # [A, L + A − 1, xy, N]
        self.distances = backend.from_numpy(np.zeros((*neighbours.shape, num_envs)))  # [A, L + A − 1, N]
        self.to_landmarks, self.to_agents = np.s_[:, : len(landmarks)], np.s_[:, len(landmarks) :]
        self.to_colliders = np.s_[:, :] if self.landmarks_collide else self.to_agents
        radius_sums = self.radii[agent_indices] + self.radii[neighbours]
        self.contact_distances = backend.from_numpy(radius_sums[self.to_colliders][..., None])

        actions = np.arange(max(self.num_actions))
        impulses = [FRAME_SECONDS * agent.acceleration * DIRECTIONS[actions % agent.move_count] for agent in agents]
        self.impulses = backend.from_numpy(np.array(impulses))  # [A, K, xy]

    # These views are made on each access, since torch.compile handles writes to one input far better than to several aliases.
    @property
    def entity_positions(self) -> Array:  # [A + L, xy, N]
        return self.state[: -len(self.agents)]

    @property
    def position(self) -> Array:  # [A, xy, N]
        return self.state[: len(self.agents)]

    @property
    def landmark_position(self) -> Array:  # [L, xy, N]
        return self.entity_positions[len(self.agents) :]

    @property
    def velocity(self) -> Array:  # [A, xy, N]
        return self.state[-len(self.agents) :]

    def sample_initial_states(self, generators: Sequence[np.random.Generator]) -> tuple[np.ndarray, np.ndarray]:
        """Sample the `state` and `goals` of a new episode from each of `generators`, in mpe2's order."""
        goals = [[generator.integers(len(self.landmarks)) for generator in generators] for _ in range(self.num_goals)]
        uniforms = np.array([generator.random((len(self.extents), 2)) for generator in generators])
        state = np.zeros((len(self.state), 2, len(generators)))
        state[: len(self.extents)] = (2 * uniforms.transpose(1, 2, 0) - 1) * self.extents[:, None, None]
        return state, np.array(goals, int).reshape(self.num_goals, len(generators))

    def update_distances(self) -> None:
        """Recompute `offsets` and `distances`. Call it after every change of position."""
        self.backend.subtract(self.entity_positions[self.neighbours], self.position[:, None], out=self.offsets)
        self.backend.compute_norms(self.offsets, out=self.distances)

    def compute_impulses(self, actions: Array) -> Array:  # [A, N] to [A, xy, N]
        return self.impulses[self.agent_indices, actions].swapaxes(1, 2)

    def move(self, actions: Array) -> None:  # actions: [A, N]
        """Advance the physics by one frame."""
        backend, position, velocity = self.backend, self.position, self.velocity
        impulse = self.compute_impulses(actions)
        if self.agents_collide:
            distances = self.distances[self.to_colliders]
            overlap = backend.softplus(self.contact_distances - distances, CONTACT_SHARPNESS)
            penetration = (self.offsets[self.to_colliders] * (overlap / distances)[:, :, None]).sum(1)
            impulse = backend.add_scaled(impulse, penetration, -CONTACT_FORCE * FRAME_SECONDS)
        if not self.velocity_first:
            backend.add_scaled(position, velocity, FRAME_SECONDS, out=position)
        backend.add_scaled(impulse, velocity, VELOCITY_DECAY, out=velocity)
        if self.velocity_first:
            backend.add_scaled(position, velocity, FRAME_SECONDS, out=position)
        self.update_distances()

    def flatten_vectors(self, vectors: Array) -> Array:
        """[A, size, xy, N] to [A, size × xy, N]."""
        return vectors.reshape(len(vectors), 2 * vectors.shape[1], self.num_envs)

    def observe(self) -> list[list[Array]]:
        """For each team, in agent order, the components of its observations, each [agents of the team, size, N]."""
        raise NotImplementedError

    def compute_rewards(self) -> Array:  # [A, N]
        raise NotImplementedError

    def has_succeeded(self) -> np.ndarray | np.bool_:  # [N]
        """Whether each episode has terminated, before or at its time limit."""
        return np.False_

    def get_colours(self) -> list[str]:
        """Return the colours of the agents and then of the landmarks, in environment 0."""
        return [agent.colour for agent in self.agents] + [landmark.colour for landmark in self.landmarks]
