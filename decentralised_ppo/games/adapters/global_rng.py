"""The global random number generators, for environments that use them."""

import hashlib
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator


class GlobalRngState:
    """One environment's state of the generators of `random`, NumPy and torch, which is active inside a `with` block.

    An environment's random numbers then depend only on its seed, and not on which others share its process.
    """

    def __init__(self, seed: int, with_torch: bool = True) -> None:
        self.with_torch = with_torch  # swapping its state costs a sixth of a small step, so otherwise it is only seeded
        self.numpy_bits = np.random.MT19937(0)
        self.seed(seed)

    def seed(self, seed: int) -> None:
        # Hashing the seed gives streams that differ from each other and from any that the environment seeds.
        self.python_seed, numpy_seed, torch_seed = struct.unpack_from("<3I", hashlib.sha256(str(seed).encode()).digest())
        set_bit_generator(self.numpy_bits)
        np.random.seed(numpy_seed)
        torch.default_generator.manual_seed(torch_seed)
        if self.with_torch:
            self.torch_state = torch.get_rng_state()

    def __enter__(self) -> None:
        random.seed(self.python_seed)  # a third of the cost of saving and setting its whole state
        set_bit_generator(self.numpy_bits)
        if self.with_torch:
            torch.set_rng_state(self.torch_state)

    def __exit__(self, *_: object) -> None:
        self.python_seed = random.getrandbits(64)
        if self.with_torch:
            self.torch_state = torch.get_rng_state()


@contextmanager
def preserve_global_rng() -> Iterator[None]:
    """Restore this process's global generators on exit, after environments have used them."""
    python_state, numpy_bits, torch_state = random.getstate(), get_bit_generator(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        set_bit_generator(numpy_bits)
        torch.set_rng_state(torch_state)
