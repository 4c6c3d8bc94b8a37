"""The peer's environment: two-agent Simple Spread, by mpe2's rules or the dissertation's, in JaxMARL's functional style."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.common import FRAME_STACK

NUM_AGENTS = 2
FRAME_SIZE = 12
EPISODE_LENGTH = 25
ACTION_FORCES = ((0.0, 0.0), (-5.0, 0.0), (5.0, 0.0), (0.0, -5.0), (0.0, 5.0))
DT, DAMPING = 0.1, 0.25
CONTACT_DISTANCE, CONTACT_FORCE, CONTACT_MARGIN = 0.3, 100.0, 1e-3


class EnvState(NamedTuple):
    position: Array  # [agents, 2]
    velocity: Array  # [agents, 2]
    landmarks: Array  # [landmarks, 2]
    time: Array  # []
    obs: Array  # [agents, frames × FRAME_SIZE], oldest frame first


def push_observation(state: EnvState) -> EnvState:
    """Push the current frame onto the stack. Its last two values are the other agent's message, which is always zero."""
    landmarks = (state.landmarks - state.position[:, None]).reshape(NUM_AGENTS, -1)
    frame = [state.velocity, state.position, landmarks, state.position[::-1] - state.position, jnp.zeros((NUM_AGENTS, 2))]
    return state._replace(obs=jnp.concatenate([state.obs[:, FRAME_SIZE:], *frame], axis=1))


def make_initial_state(position: Array, landmarks: Array, frames: int = FRAME_STACK) -> EnvState:
    empty_obs = jnp.zeros((NUM_AGENTS, frames * FRAME_SIZE))
    return push_observation(EnvState(position, jnp.zeros_like(position), landmarks, jnp.int32(0), empty_obs))


def reset(key: Array, frames: int) -> EnvState:
    position, landmarks = jax.random.uniform(key, (2, NUM_AGENTS, 2), minval=-1, maxval=1)
    return make_initial_state(position, landmarks, frames)


def step(key: Array, state: EnvState, actions: Array, v2: bool = False) -> tuple[EnvState, Array, Array]:
    """Return the next state (reset if the episode ended), the unclipped rewards [agents], and the done flag."""
    offset = state.position - state.position[::-1]
    distance = jnp.linalg.norm(offset[0])
    penetration = jax.nn.softplus((CONTACT_DISTANCE - distance) / CONTACT_MARGIN) * CONTACT_MARGIN
    force = jnp.array(ACTION_FORCES)[actions] + CONTACT_FORCE * penetration * offset / jnp.maximum(distance, 1e-12)
    velocity = state.velocity * (1 - DAMPING) + force * DT
    position = state.position + (velocity if v2 else state.velocity) * DT
    state = push_observation(state._replace(position=position, velocity=velocity, time=state.time + 1))

    landmark_distance = jnp.linalg.norm(state.landmarks[:, None] - position, axis=-1).min(axis=1).sum()
    collided = jnp.linalg.norm(position[0] - position[1]) < CONTACT_DISTANCE
    rewards = jnp.full(NUM_AGENTS, -0.5 * (landmark_distance + collided + v2))  # in v2, each agent collides with itself
    done = state.time >= EPISODE_LENGTH
    reset_state = reset(key, state.obs.shape[1] // FRAME_SIZE)
    return jax.tree.map(lambda new, old: jnp.where(done, new, old), reset_state, state), rewards, done
