"""CPU and GPU kernels, which replace the stock GRU's `unroll` while its code and layers are unchanged."""

from decentralised_ppo.gru.definition import plain_unroll
from decentralised_ppo.gru.dispatch import enable_kernel, frozen, kernel_may_stand_in

__all__ = ["enable_kernel", "frozen", "kernel_may_stand_in", "plain_unroll"]
