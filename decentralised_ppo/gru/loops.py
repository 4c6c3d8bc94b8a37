"""The GRU's loops over steps, which Numba compiles whole, so that they need no Python and no GIL.

A `state` is a hidden state. `keep` [T, B] is false where the state becomes `initial_state` [H] before that step.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import overload

from decentralised_ppo.common.jit import cached_jit, jit
from decentralised_ppo.gru.products import matmul

HALF, ONE = np.float32(0.5), np.float32(1)  # Python's floats would turn the compiled arithmetic into float64


def to_float32(x: Any) -> Any:
    """float32 from either type."""


def to_compute_dtype(x: Any, like: Any) -> Any:
    """float32, rounded to the type of an array."""


@overload(to_float32, strict=False)
def _to_float32(x: Any) -> Any:
    return (lambda x: np.int32(np.int32(x) << 16).view(np.float32)) if x == numba.int16 else (lambda x: x)


@overload(to_compute_dtype, strict=False)
def _to_compute_dtype(x: Any, like: Any) -> Any:
    if like.dtype == numba.int16:
        return lambda x, like: np.int16(np.uint32(np.float32(x).view(np.uint32) + 0x8000) >> 16)
    return lambda x, like: x


@jit
def tanh(x: Any) -> Any:
    """Lambert's continued fraction gives tanh(x/2) = p/q, which is then doubled. Unlike libm's tanh, this vectorises."""
    f = np.float32
    y = HALF * (f(10) if x > 10 else f(-10) if x < -10 else x)
    s = y * y
    p, q = y * (f(135135) + s * (f(17325) + s * (f(378) + s))), f(135135) + s * (f(62370) + s * (f(3150) + s * f(28)))
    return f(2) * p * q / (p * p + q * q)


def vectorise_over_units(cell: Callable[..., None]) -> Callable[..., None]:
    """Turns the arithmetic of one unit j, in row i of step t, into a vectorised loop over some rows."""
    inlined = jit(inline="always")(cell)

    def loop(t: int, rows: slice, size: int, keep: Any, arrays: Any) -> None:
        for row in range(rows.start, rows.stop):
            i = np.uint64(row ^ (row >> 62))  # just row, but hidden: else LLVM checks overlap over all rows, and runs 6× slower
            row_keep = np.float32(keep[t + 1, i]) if t + 1 < len(keep) else ONE
            for j in range(size):
                inlined(np.uint64(t), i, j, row_keep, arrays)

    return jit(inline="always")(loop)


# A step forward is three short loops, which a core gets through faster than one long one.


@vectorise_over_units
def compute_gates(t: Any, i: Any, j: Any, keep: Any, arrays: Any) -> None:
    """Overwrites the products with the reset gate, 1 − the update gate, the gated product and the candidate state."""
    from_x, from_h, x_bias, h_bias = arrays
    reset = HALF + HALF * tanh(HALF * (from_x[i, 0, j] + from_h[i, 0, j] + (x_bias[0, j] + h_bias[0, j])))  # the sigmoid
    forget = HALF - HALF * tanh(HALF * (from_x[i, 1, j] + from_h[i, 1, j] + (x_bias[1, j] + h_bias[1, j])))
    reset_product = reset * (from_h[i, 2, j] + h_bias[2, j])
    from_h[i, 0, j], from_h[i, 1, j], from_h[i, 2, j] = reset, forget, reset_product
    from_x[i, 2, j] = tanh(from_x[i, 2, j] + x_bias[2, j] + reset_product)


@vectorise_over_units
def compute_next_state(t: Any, i: Any, j: Any, keep: Any, arrays: Any) -> None:
    from_x, from_h, states, rounded_states, out = arrays
    state = states[t, i, j] + from_h[i, 1, j] * (from_x[i, 2, j] - states[t, i, j])
    out[t, i, j] = tanh(state)
    states[t + 1, i, j], rounded_states[t + 1, i, j] = state, to_compute_dtype(state, rounded_states)


@vectorise_over_units
def store_derivatives(t: Any, i: Any, j: Any, keep: Any, arrays: Any) -> None:
    """The next state's derivatives by x's candidate, the two gates and the state's candidate; then 1 − the update gate."""
    from_x, from_h, states, partials = arrays
    reset, forget, reset_product, new = from_h[i, 0, j], from_h[i, 1, j], from_h[i, 2, j], from_x[i, 2, j]
    d_new, d_update = forget * (ONE - new * new), forget * (ONE - forget) * (states[t, i, j] - new)
    partials[t, i, 0, j] = to_compute_dtype(d_new, partials)
    partials[t, i, 1, j] = to_compute_dtype(d_new * reset_product * (ONE - reset), partials)
    partials[t, i, 2, j] = to_compute_dtype(d_update, partials)
    partials[t, i, 3, j] = to_compute_dtype(d_new * reset, partials)
    partials[t, i, 4, j] = to_compute_dtype(forget, partials)


@vectorise_over_units
def backpropagate_step(t: Any, i: Any, j: Any, keep: Any, arrays: Any) -> None:
    partials, out, d_out, d_carried, d_gates = arrays
    d_state = d_out[t, i, j] * (ONE - out[t, i, j] * out[t, i, j]) + keep * d_carried[i, j]
    for gate in range(4):
        d_gates[t, i, gate, j] = to_compute_dtype(d_state * to_float32(partials[t, i, gate, j]), partials)
    d_carried[i, j] = d_state * (ONE - to_float32(partials[t, i, 4, j]))


@cached_jit(_nrt=False)  # reference counting would stop the loops from vectorising
def forward_steps(first: int, last: int, x: Any, state: Any, keep: Any, input_panels: Any, panels: Any, *arrays: Any) -> None:
    x_bias, h_bias, initial_state, from_x, from_h, states, rounded_states, out, partials = arrays
    rows, size = slice(first, last), state.shape[1]
    for i in range(first, last):
        for j in range(size):
            states[0, i, j], rounded_states[0, i, j] = state[i, j], to_compute_dtype(state[i, j], rounded_states)
    for t in range(len(keep)):
        for i in range(first, last):
            if not keep[t, i]:
                for j in range(size):
                    states[t, i, j] = initial_state[j]
                    rounded_states[t, i, j] = to_compute_dtype(initial_state[j], rounded_states)
        matmul(x[t][first:last], input_panels, from_x[first:last], False)
        matmul(rounded_states[t][first:last], panels, from_h[first:last], False)
        compute_gates(t, rows, size, keep, (from_x, from_h, x_bias, h_bias))
        compute_next_state(t, rows, size, keep, (from_x, from_h, states, rounded_states, out))
        if len(partials):
            store_derivatives(t, rows, size, keep, (from_x, from_h, states, partials))


@cached_jit(_nrt=False)
def backward_steps(first: int, last: int, keep: Any, panels: Any, *arrays: Any) -> None:
    _, _, _, d_carried, d_gates = arrays
    for t in range(len(keep) - 1, -1, -1):
        backpropagate_step(t, slice(first, last), d_carried.shape[1], keep, arrays)
        if t:
            matmul(d_gates[t, first:last, 1:], panels, d_carried[first:last], True)
