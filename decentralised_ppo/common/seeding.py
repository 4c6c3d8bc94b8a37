"""The random streams that a run's seed gives its agents."""

import numpy as np
import torch


def make_agent_generator(seed: int, agent_index: int) -> torch.Generator:
    """An agent's own random stream. It is on the CPU, so that a run can change device."""
    sequence = np.random.SeedSequence(seed, spawn_key=(1, agent_index))
    return torch.Generator().manual_seed(sequence.generate_state(1, np.uint64).item())
