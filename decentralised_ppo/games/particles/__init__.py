"""Batched particle environments. Given the same seeds and actions, they reproduce mpe2's episodes."""

from decentralised_ppo.games.particles.factory import make_particle_env
from decentralised_ppo.games.particles.vector_env import ParticleEnv

__all__ = ["ParticleEnv", "make_particle_env"]
