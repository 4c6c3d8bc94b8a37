"""mpe2's partial observability: an agent may observe only its nearest neighbours, or only those within a radius."""

from dataclasses import dataclass

import numpy as np

from decentralised_ppo.games.particles.arrays import Array
from decentralised_ppo.games.particles.world import World


@dataclass(frozen=True)
class Visibility:
    """The fields are mpe2's arguments. If any of them limits the view, the world must use `NumPyBackend`."""

    num_agent_neighbors: int | None = None
    num_landmark_neighbors: int | None = None
    radius: float | None = None
    knn_mode: str = "compact"  # nearest first; "masked" keeps each entity's slot

    @property
    def is_full(self) -> bool:
        return self.num_agent_neighbors is None and self.num_landmark_neighbors is None and self.radius is None

    @property
    def sorts_agents(self) -> bool:
        return self.knn_mode == "compact" and (self.num_agent_neighbors is not None or self.radius is not None)

    def observe_offsets(self, world: World) -> Array:
        """Return the observed offsets to the landmarks and then to the other agents: [A, slots × xy, N]."""
        if self.is_full:
            return world.flatten_vectors(world.offsets)
        landmarks = self.select_visible(
            world.offsets[world.to_landmarks], world.distances[world.to_landmarks], self.num_landmark_neighbors
        )
        return world.flatten_vectors(
            np.concatenate([landmarks, self.select_visible_agents(world, world.offsets[world.to_agents])], 1)
        )

    def select_visible_agents(self, world: World, vectors: np.ndarray) -> np.ndarray:
        """Arrange `vectors` [A, A − 1, xy, N], one for each other agent, in the slots in which those agents are observed."""
        return self.select_visible(vectors, world.distances[world.to_agents], self.num_agent_neighbors)

    def select_visible(self, vectors: np.ndarray, distances: np.ndarray, max_count: int | None) -> np.ndarray:
        """Convert `vectors` [A, entities, xy, N] to [A, slots, xy, N], with zeros for entities that are not visible."""
        if max_count is None and self.radius is None:
            return vectors
        if self.radius is not None:
            vectors = vectors * (distances <= self.radius)[:, :, None]
        nearest = distances.argsort(1)[:, :max_count, None]
        selected = np.take_along_axis(vectors, nearest, 1)
        if self.knn_mode == "masked":
            slots = np.zeros_like(vectors)
            np.put_along_axis(slots, nearest, selected, 1)
        else:
            slots = np.zeros((len(vectors), max_count or vectors.shape[1], *vectors.shape[2:]))
            slots[:, : selected.shape[1]] = selected
        return slots
