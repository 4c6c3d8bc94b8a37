"""The few operations whose APIs differ between NumPy and torch, so that the world's arithmetic is written once.

On a CPU, a small operation costs torch several times what it costs NumPy. On a GPU, each of these is one kernel.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any  # an ndarray or a Tensor


class NumPyBackend:
    subtract = staticmethod(np.subtract)
    concatenate = staticmethod(np.concatenate)

    def from_numpy(self, values: np.ndarray) -> Array:
        return values

    def add_scaled(self, base: Array, term: Array, scale: float, out: Array = None) -> Array:
        return np.add(base, scale * term, out=out)

    def compute_norms(self, vectors: Array, out: Array = None) -> Array:
        """[..., xy, N] to [..., N]."""
        squares = vectors * vectors
        return np.sqrt(squares[..., 0, :] + squares[..., 1, :], out=out)

    def reduce_min(self, values: Array, axis: int) -> Array:
        return np.minimum.reduce(values, axis)

    def softplus(self, values: Array, sharpness: float) -> Array:
        return np.logaddexp(0.0, sharpness * values) / sharpness

    def to_batch_first(self, values: Array) -> Tensor:
        """[..., size, N] to a new float32 tensor [..., N, size]."""
        return torch.from_numpy(values.swapaxes(-1, -2).astype(np.float32, order="C"))


class TorchBackend:
    subtract = staticmethod(torch.subtract)
    concatenate = staticmethod(torch.concatenate)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def from_numpy(self, values: np.ndarray) -> Array:
        return torch.from_numpy(values).to(self.device)

    def add_scaled(self, base: Array, term: Array, scale: float, out: Array = None) -> Array:
        return torch.add(base, term, alpha=scale, out=out)

    def compute_norms(self, vectors: Array, out: Array = None) -> Array:
        return torch.linalg.vector_norm(vectors, dim=-2, out=out)

    def reduce_min(self, values: Array, axis: int) -> Array:
        return values.amin(axis)

    def softplus(self, values: Array, sharpness: float) -> Array:
        return torch.nn.functional.softplus(values, beta=sharpness, threshold=50)

    def to_batch_first(self, values: Array) -> Tensor:
        return values.swapaxes(-1, -2).to(torch.float32, memory_format=torch.contiguous_format)


Backend = NumPyBackend | TorchBackend
