"""The GRU's Triton kernels. Shapes: T steps, B rows, F features, H units; the gates are in torch's order: reset, update, new.

A program owns a tile of ROWS rows and UNITS units, and no other program writes there, so the results are deterministic.
A unit's next state needs all units of its row. So a `chunk` kernel, whose tile spans all units, runs through all steps with its
state and weights on the chip. A `step` kernel shares the units among programs, and the end of its launch is what joins them.

All arrays but `keep` are contiguous. A `state` is a hidden state, and an `index` is step × B + row.
Factors are rounded to COMPUTE_DTYPE, and all sums are float32.
Masks compare indices and not steps, since Triton's interpreter cannot mix a comparison of two scalars into a mask.
"""

# Triton reads a kernel's annotations as its own types, so only the constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton's convention is upper case for compile-time constants.
# ruff: noqa: N803

import triton
import triton.language as tl

# One compiled kernel then serves every batch, so the one that was checked is the one that trains.
kernel = triton.jit(do_not_specialize=["keep", "keep_step", "keep_row", "step", "steps", "rows"])


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def add_product(total, left, right, COMPUTE_DTYPE: tl.constexpr):
    return tl.dot(left.to(COMPUTE_DTYPE), right.to(COMPUTE_DTYPE), total, input_precision="ieee")  # the default would be TF32


@triton.jit
def get_tile(rows, SIZE: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr):
    """This program's rows [ROWS, 1] and units [1, UNITS], and which of its elements exist."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    unit = (tl.program_id(1) * UNITS + tl.arange(0, UNITS))[None, :]
    return row, unit, (row < rows) & (unit < SIZE)


@triton.jit
def load_keep(keep, keep_step, keep_row, step, steps, row, rows):
    """Whether each row's state is carried into this step. It always is into the one after the last."""
    exists = (row < rows) & (step * rows + row < steps * rows)
    return tl.load(keep + step * keep_step + row * keep_row, exists, 1) != 0


@triton.jit
def load_gates(pointers, stride, mask):
    return tl.load(pointers, mask, 0.0), tl.load(pointers + stride, mask, 0.0), tl.load(pointers + 2 * stride, mask, 0.0)


@triton.jit
def store_gates(pointers, stride, reset, update, new, mask):
    tl.store(pointers, reset, mask)
    tl.store(pointers + stride, update, mask)
    tl.store(pointers + 2 * stride, new, mask)


@triton.jit
def compute_gate_products(
    input_rows, weight, row_mask, unit,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, DEPTH: tl.constexpr, COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """A tile of each gate of inputs × weight [3 H, WIDTH]ᵀ. `input_rows` [ROWS, 1] points to the rows of the inputs."""
    reset = tl.zeros((row_mask.shape[0], unit.shape[1]), tl.float32)
    update, new = reset, reset
    for start in range(0, WIDTH, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(input_rows + inner[None, :], row_mask & (inner[None, :] < WIDTH), 0.0)
        weight_mask = (inner[:, None] < WIDTH) & (unit < SIZE)
        w_reset, w_update, w_new = load_gates(weight + unit * WIDTH + inner[:, None], SIZE * WIDTH, weight_mask)
        reset = add_product(reset, left, w_reset, COMPUTE_DTYPE)
        update = add_product(update, left, w_update, COMPUTE_DTYPE)
        new = add_product(new, left, w_new, COMPUTE_DTYPE)
    return reset, update, new


@triton.jit
def apply_cell(x_reset, x_update, x_new, h_reset, h_update, h_new, state, input_bias, bias, unit, SIZE: tl.constexpr):
    """From the six products: the next state, and the four values that its gradient needs."""
    bx_reset, bx_update, bx_new = load_gates(input_bias + unit, SIZE, unit < SIZE)
    bh_reset, bh_update, bh_new = load_gates(bias + unit, SIZE, unit < SIZE)
    reset = tl.sigmoid(x_reset + bx_reset + h_reset + bh_reset)
    update = tl.sigmoid(x_update + bx_update + h_update + bh_update)
    h_new += bh_new
    new = tanh(x_new + bx_new + reset * h_new)
    return new + update * (state - new), reset, update, new, h_new


@triton.jit
def apply_training_cell(
    from_x, h_reset, h_update, h_new, state, input_bias, bias, out, gates, index, unit, mask, SIZE: tl.constexpr
):
    """Returns the next state, and writes the step's part of out [T, B, H] and gates [T, B, 4, H]."""
    x_reset, x_update, x_new = load_gates(from_x + index * 3 * SIZE + unit, SIZE, mask)
    state, reset, update, new, h_new = apply_cell(
        x_reset, x_update, x_new, h_reset, h_update, h_new, state, input_bias, bias, unit, SIZE
    )
    tl.store(out + index * SIZE + unit, tanh(state), mask)
    store_gates(gates + index * 4 * SIZE + unit, SIZE, reset, update, new, mask)
    tl.store(gates + (index * 4 + 3) * SIZE + unit, h_new, mask)
    return state


@triton.jit
def cell_backward(d_carried, d_out, out, states, gates, d_from_x, d_from_h, index, unit, mask, SIZE: tl.constexpr):
    """Writes a step's part of d_from_x and d_from_h [T, B, 3 H], given what later steps pass back to its next state.

    Returns the part of its first state's gradient that bypasses the product, and the three gates of d_from_h.
    """
    here = index * SIZE + unit
    output = tl.load(out + here, mask, 0.0)
    d_next = d_carried + tl.load(d_out + here, mask, 0.0) * (1 - output * output)
    reset, update, new = load_gates(gates + index * 4 * SIZE + unit, SIZE, mask)
    h_new = tl.load(gates + (index * 4 + 3) * SIZE + unit, mask, 0.0)
    d_new = d_next * (1 - update) * (1 - new * new)
    d_reset = d_new * h_new * reset * (1 - reset)
    d_update = d_next * (tl.load(states + here, mask, 0.0) - new) * update * (1 - update)
    store_gates(d_from_x + index * 3 * SIZE + unit, SIZE, d_reset, d_update, d_new, mask)
    store_gates(d_from_h + index * 3 * SIZE + unit, SIZE, d_reset, d_update, d_new * reset, mask)
    return d_next * update, d_reset, d_update, d_new * reset


@kernel
def act_step(
    x, given_state, initial_state, input_weight, weight, input_bias, bias, out, states, keep, keep_step, keep_row, steps, rows,
    FEATURES: tl.constexpr,
    SIZE: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr, COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """A lone step with no gradient, both of its products included."""
    row, unit, mask = get_tile(rows, SIZE, ROWS, UNITS)
    kept = load_keep(keep, keep_step, keep_row, 0, steps, row, rows)
    state_rows = tl.where(kept, given_state + row * SIZE, initial_state + row * 0)
    x_reset, x_update, x_new = compute_gate_products(
        x + row * FEATURES, input_weight, row < rows, unit, FEATURES, SIZE, DEPTH, COMPUTE_DTYPE
    )
    h_reset, h_update, h_new = compute_gate_products(state_rows, weight, row < rows, unit, SIZE, SIZE, DEPTH, COMPUTE_DTYPE)
    state = tl.load(state_rows + unit, mask, 0.0)
    tl.store(states + row * SIZE + unit, state, mask)
    state, _, _, _, _ = apply_cell(x_reset, x_update, x_new, h_reset, h_update, h_new, state, input_bias, bias, unit, SIZE)
    tl.store(states + (rows + row) * SIZE + unit, state, mask)
    tl.store(out + row * SIZE + unit, tanh(state), mask)


@kernel
def forward_step(
    step, previous_state, initial_state, from_x, weight, input_bias, bias, out, states, gates,
    keep, keep_step, keep_row, steps, rows,
    SIZE: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr, COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """`previous_state` [B, H] is the given state at step 0, and states[step] after that."""
    row, unit, mask = get_tile(rows, SIZE, ROWS, UNITS)
    index = step * rows + row
    kept = load_keep(keep, keep_step, keep_row, step, steps, row, rows)
    state_rows = tl.where(kept, previous_state + row * SIZE, initial_state + row * 0)
    h_reset, h_update, h_new = compute_gate_products(state_rows, weight, row < rows, unit, SIZE, SIZE, DEPTH, COMPUTE_DTYPE)
    state = tl.load(state_rows + unit, mask, 0.0)
    tl.store(states + row * SIZE + unit, state, mask & (index < rows))  # step 0 alone
    state = apply_training_cell(from_x, h_reset, h_update, h_new, state, input_bias, bias, out, gates, index, unit, mask, SIZE)
    reset_state = tl.load(initial_state + unit, unit < SIZE, 0.0)
    state = tl.where(load_keep(keep, keep_step, keep_row, step + 1, steps, row, rows), state, reset_state)
    tl.store(states + (index + rows) * SIZE + unit, state, mask)


@kernel
def backward_step(
    step, direct, d_out, weight, out, states, gates, d_from_x, d_from_h, keep, keep_step, keep_row, steps, rows,
    SIZE: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr, COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """`direct` [B, H] hands the gradient that bypasses the product from each launch to the next."""
    row, unit, mask = get_tile(rows, SIZE, ROWS, UNITS)
    index = step * rows + row
    row_mask = (row < rows) & (index + rows < steps * rows) & load_keep(keep, keep_step, keep_row, step + 1, steps, row, rows)
    d_carried = tl.load(direct + row * SIZE + unit, mask & row_mask, 0.0)
    for start in range(0, 3 * SIZE, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(d_from_h + (index + rows) * 3 * SIZE + inner[None, :], row_mask & (inner[None, :] < 3 * SIZE), 0.0)
        right = tl.load(weight + inner[:, None] * SIZE + unit, (inner[:, None] < 3 * SIZE) & (unit < SIZE), 0.0)
        d_carried = add_product(d_carried, left, right, COMPUTE_DTYPE)
    d_state, _, _, _ = cell_backward(d_carried, d_out, out, states, gates, d_from_x, d_from_h, index, unit, mask, SIZE)
    tl.debug_barrier()  # another thread of this program may hold the same element, and must have read it first
    tl.store(direct + row * SIZE + unit, d_state, mask)


@kernel
def forward_chunk(
    given_state, initial_state, from_x, weight, input_bias, bias, out, states, gates, keep, keep_step, keep_row, steps, rows,
    SIZE: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    row, unit, mask = get_tile(rows, SIZE, ROWS, UNITS)
    inner = tl.arange(0, UNITS)[:, None]
    w_reset, w_update, w_new = load_gates(weight + unit * SIZE + inner, SIZE * SIZE, (inner < SIZE) & (unit < SIZE))
    zeros = tl.zeros((ROWS, UNITS), tl.float32)
    state = tl.load(given_state + row * SIZE + unit, mask, 0.0)
    for step in range(steps):
        index = step * rows + row
        reset_state = tl.load(initial_state + unit, unit < SIZE, 0.0)
        state = tl.where(load_keep(keep, keep_step, keep_row, step, steps, row, rows), state, reset_state)
        tl.store(states + index * SIZE + unit, state, mask)
        h_reset = add_product(zeros, state, w_reset, COMPUTE_DTYPE)
        h_update = add_product(zeros, state, w_update, COMPUTE_DTYPE)
        h_new = add_product(zeros, state, w_new, COMPUTE_DTYPE)
        state = apply_training_cell(
            from_x, h_reset, h_update, h_new, state, input_bias, bias, out, gates, index, unit, mask, SIZE
        )
    tl.store(states + (steps * rows + row) * SIZE + unit, state, mask)


@kernel
def backward_chunk(
    d_out, weight, out, states, gates, d_from_x, d_from_h, keep, keep_step, keep_row, steps, rows,
    SIZE: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    row, unit, mask = get_tile(rows, SIZE, ROWS, UNITS)
    inner = tl.arange(0, UNITS)[:, None]
    w_reset, w_update, w_new = load_gates(weight + inner * SIZE + unit, SIZE * SIZE, (inner < SIZE) & (unit < SIZE))
    d_state = tl.zeros((ROWS, UNITS), tl.float32)
    for done in range(steps):
        step = steps - 1 - done
        d_state, d_reset, d_update, d_new = cell_backward(
            d_state, d_out, out, states, gates, d_from_x, d_from_h, step * rows + row, unit, mask, SIZE
        )
        d_state = add_product(d_state, d_reset, w_reset, COMPUTE_DTYPE)
        d_state = add_product(d_state, d_update, w_update, COMPUTE_DTYPE)
        d_state = add_product(d_state, d_new, w_new, COMPUTE_DTYPE)
        d_state = tl.where(load_keep(keep, keep_step, keep_row, step, steps, row, rows), d_state, 0.0)
